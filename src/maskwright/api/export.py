"""`export`: a run's checkpoint, or another model, as a Transformers folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright import extras
from maskwright.api.status import examine
from maskwright.errors import InputError
from maskwright.health.verdict import Outcome
from maskwright.hf import hub
from maskwright.results import Exported
from maskwright.run.directory import outcome_at
from maskwright.run.session import Session, open_session
from maskwright.storage import export_folder, output_folder
from maskwright.storage.buckets import inputs, remote
from maskwright.storage.files import StrPath
from maskwright.storage.output_folder import OutputFolder
from maskwright.telemetry import jsonl


def export(
    run: StrPath, out: StrPath, *, step: int | None = None, onnx: bool = False, push: str | None = None
) -> Exported:
    """Write a model as a stock Transformers folder. Of a run, by default the checkpoint that it exports itself.

    `run` may also be a Transformers folder or a Hub model. `onnx` adds `model.onnx`. `push` names a repository on the
    Hub to upload the folder to.
    """
    name = os.fspath(run)
    source = Path(inputs.cached(name)).expanduser()
    folder = Path(out).expanduser()
    if onnx:
        extras.require("onnx", "--onnx")
    if push:
        hub.require_login(push)
    with open_session() as session, _claimed(folder, source, step):
        export_folder.require_replaceable(folder, in_run=False, with_onnx=onnx)
        for entry in ("checkpoints", jsonl.NAME) if remote.is_address(name) else ():
            if inputs.exists(address := f"{name.rstrip('/')}/{entry}"):
                inputs.fetch(address, session.log, session.stop)
        step = _write(name, source, folder.resolve(), step, onnx, session)
        url = None
        if push:
            session.log.stage(f"pushing to {push}")
            with session.stop.at_once(f"pushing to {push}"):
                url = hub.push(folder, list(OutputFolder(folder, "export").listed()), push)
    return Exported(str(folder), step, str(folder / export_folder.ONNX) if onnx else None, url)


@contextmanager
def _claimed(folder: Path, source: Path, step: int | None) -> Iterator[None]:
    """Keep other commands out of the folder. A run's model must stay the one that its scores describe."""
    is_own = _is_run(source) and folder.resolve() == (source / "model").resolve()
    paths = (Path(os.path.abspath(folder)), folder.resolve())  # noqa: PTH100 - a run's `model` may be a link
    is_in_run = _is_run(folder) or any(path.name == "model" and _is_run(path.parent) for path in paths)
    if is_in_run and not (is_own and step is None):
        message = f"{folder} belongs to a run, which keeps there the model that its scores describe."
        raise InputError("output-exists", message, "Give another --out.")
    if folder.resolve() == source.resolve():
        raise InputError("output-exists", f"{folder} is the model that is to be read.", "Give another --out.")
    owned = OutputFolder(source, "run") if is_own else OutputFolder(folder, "export")
    with output_folder.created(folder), owned.locked():
        yield


def _is_run(folder: Path) -> bool:
    return OutputFolder(folder, "run").is_ours()


def _write(name: str, source: Path, folder: Path, step: int | None, onnx: bool, session: Session) -> int | None:
    """Export a checkpoint and return its step, or else a model that has no run."""
    stage = f"exporting the model, and checking it in Transformers{' and onnxruntime' if onnx else ''}"
    session.announce_torch()
    from maskwright.hf.export import export_model
    from maskwright.hf.load import from_checkpoint, open_model
    from maskwright.storage import checkpoint_format

    has_log = (source / jsonl.NAME).exists()
    if not (has_log or step is not None or checkpoint_format.folders(source)):
        model = open_model(name, session.log)
        session.log.stage(stage)
        export_model(model, folder, Outcome(), session.stop, onnx)
        return None
    session.log.stage(stage)
    checkpoint = checkpoint_format.to_export(source, session.log, step)
    outcome = outcome_at(examine(source)[0], checkpoint.step) if has_log else Outcome()
    export_model(from_checkpoint(checkpoint, str(checkpoint.folder)), folder, outcome, session.stop, onnx)
    return checkpoint.step
