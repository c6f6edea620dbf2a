"""`--out` in a bucket: the work is done in a local folder, which is uploaded in the background."""

import hashlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from maskwright.errors import InputError, MaskwrightError
from maskwright.runtime.context import RankContext
from maskwright.storage import files
from maskwright.storage.buckets import remote
from maskwright.storage.buckets.mirror import Mirror
from maskwright.storage.files import StrPath
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Activity, StageKind

# All are guesses. The log alone is uploaded less often than a checkpoint, which goes at once.
_POLL_SECONDS = 0.5
_LOG_SECONDS = 60
_RETRY_SECONDS = 5
_LAST_ATTEMPTS = 3


class Destination(NamedTuple):
    """The folder to work in, and the address that it is uploaded to, if any."""

    folder: Path
    address: str | None = None

    def __str__(self) -> str:
        return self.address or str(self.folder)

    def name_of(self, entry: str) -> str:
        return f"{self.address}/{entry}" if self.address else str(self.folder / entry)


def destination(out: StrPath) -> Destination:
    if not remote.is_address(out):
        return Destination(Path(out).expanduser())
    address = str(out).rstrip("/")
    remote.filesystem(address)  # refuses at once if the extra is missing
    digest = hashlib.sha256(address.encode()).hexdigest()[:12]
    return Destination(files.cache_folder() / "outputs" / f"{Path(address).name[:40]}-{digest}", address)


@contextmanager
def mirrored(
    out: Destination, names: Collection[str], context: RankContext, has_started: Callable[[], bool] = lambda: True
) -> Iterator[Callable[[], None]]:
    """Fetch what the bucket has of these entries, and upload them as they change. Only rank 0 does.

    Nothing is uploaded until the work `has_started`, so a refused command cannot take the folder from another job.
    Yields a function that completes the upload, as the end of the block also does.
    """
    if not (out.address and context.world.is_main):
        yield lambda: None
        return
    mirror = Mirror(out.address, out.folder, names)
    context.log.stage(f"fetching any earlier work from {out.address} into {out.folder}", kind=StageKind.LOADING)
    with remote.explained("write to", out.address):
        mirror.require_writable()
        mirror.pull(context.advance, context.log)
    done = threading.Event()
    thread = threading.Thread(
        target=_keep_uploading, args=(mirror, has_started, done, context), daemon=True, name="uploads"
    )
    thread.start()

    def complete() -> None:
        if has_started() and not done.is_set() and mirror.is_behind():
            # Shown, but no event: a stage after the run's end would read as a new start.
            context.log.activity = Activity(f"uploading to {out.address}", kind=StageKind.LOADING)
        done.set()
        thread.join()
        if has_started():
            _upload_the_rest(mirror, context)

    try:
        yield complete
    finally:
        complete()


def _keep_uploading(
    mirror: Mirror, has_started: Callable[[], bool], done: threading.Event, context: RankContext
) -> None:
    uploaded_at = time.monotonic()
    has_warned = False
    while not done.wait(_POLL_SECONDS):
        if not (has_started() and mirror.is_behind(with_logs=time.monotonic() - uploaded_at > _LOG_SECONDS)):
            continue
        try:
            with remote.explained("upload to", mirror.address, MaskwrightError):
                mirror.push()
            uploaded_at = time.monotonic()
        except InputError as error:  # the last upload raises it again
            context.stop.signal = error.code
            return
        except MaskwrightError as error:
            if not has_warned:
                has_warned = True
                fix = "Training goes on and the upload is tried again; until it works, only this machine can resume."
                context.log.emit(Finding("upload-failed", "warning", error.message, fix, context.log.step))
            done.wait(_RETRY_SECONDS)


def _upload_the_rest(mirror: Mirror, context: RankContext) -> None:
    for attempts_left in reversed(range(_LAST_ATTEMPTS)):
        try:
            with remote.explained("upload to", mirror.address, MaskwrightError):
                if mirror.is_behind():
                    mirror.push()
            return
        except InputError:
            raise
        except MaskwrightError as error:
            if not attempts_left:
                message = f"{error.message} All is saved in {mirror.folder}."
                raise MaskwrightError(error.code, message, error.fix) from None
            context.log.beat("trying again")
            time.sleep(_RETRY_SECONDS)
