"""`export`: a run's checkpoint, or another model, as a Transformers folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright import extras
from maskwright.api.status import examine
from maskwright.errors import InputError
from maskwright.health.verdict import Outcome
from maskwright.hf import hub
from maskwright.results import Exported
from maskwright.run.directory import outcome_at
from maskwright.run.session import open_session
from maskwright.storage import export_folder, output_folder
from maskwright.storage.buckets import inputs, remote
from maskwright.storage.files import StrPath
from maskwright.storage.output_folder import OutputFolder
from maskwright.telemetry import jsonl
from maskwright.telemetry.log import Log

if TYPE_CHECKING:
    from maskwright.hf.load import Pretrained


def export(
    run: StrPath,
    out: StrPath,
    *,
    step: int | None = None,
    onnx: bool = False,
    int8: bool = False,
    valid: StrPath | None = None,
    push: str | None = None,
) -> Exported:
    """Write a model as a stock Transformers folder. Of a run, by default the checkpoint that it exports itself.

    `run` may also be a Transformers folder or a Hub model. `onnx` adds `model.onnx`. `int8` adds `model_int8.onnx`
    too, if that does well on the file `valid`, or else on the run's held-out examples. `push` names a repository on the
    Hub to upload the folder to.
    """
    name = os.fspath(run)
    source = Path(inputs.cached(name)).expanduser()
    folder = Path(out).expanduser()
    if valid and not int8:
        raise InputError("bad-setting", "--valid cannot apply: it is what --int8 is checked on.", "Drop it.")
    onnx = onnx or int8
    if onnx:
        extras.require("onnx", "--onnx")
    if push:
        hub.require_login(push)
    with open_session() as session, _claimed(folder, source, step):
        export_folder.require_replaceable(folder, in_run=False, with_onnx=onnx, with_int8=int8)
        for entry in ("checkpoints", jsonl.NAME) if remote.is_address(name) else ():
            if inputs.exists(address := f"{name.rstrip('/')}/{entry}"):
                inputs.fetch(address, session.log, session.stop)
        session.announce_torch()
        from maskwright.hf.export import export_model
        from maskwright.run.int8 import Int8Check, held_out

        model, outcome, step = _open(name, source, step, session.log)
        check = None
        if int8:
            examples = held_out(model, os.fspath(valid) if valid else None, session.log)
            check = Int8Check(model, examples, outcome, session.alone)
        session.log.stage(f"exporting the model, and checking it in Transformers{' and onnxruntime' if onnx else ''}")
        export_model(model, folder.resolve(), outcome, session.stop, onnx, check)
        url = None
        if push:
            session.log.stage(f"pushing to {push}")
            with session.stop.at_once(f"pushing to {push}"):
                url = hub.push(folder, list(OutputFolder(folder, "export").listed()), push)
    return Exported(
        out=str(folder),
        step=step,
        onnx=str(folder / export_folder.ONNX) if onnx else None,
        url=url,
        int8=str(folder / export_folder.ONNX_INT8) if int8 else None,
        tradeoff=check.measured if check else None,
    )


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


def _open(name: str, source: Path, step: int | None, log: Log) -> tuple["Pretrained", Outcome, int | None]:
    """Return a checkpoint's model with its outcome and its step, or else a model that has no run."""
    from maskwright.hf.load import from_checkpoint, open_model
    from maskwright.storage import checkpoint_format

    has_log = (source / jsonl.NAME).exists()
    if not (has_log or step is not None or checkpoint_format.folders(source)):
        return open_model(name, log), Outcome(), None
    checkpoint = checkpoint_format.to_export(source, log, step)
    outcome = outcome_at(examine(source)[0], checkpoint.step) if has_log else Outcome()
    return from_checkpoint(checkpoint, name), outcome, checkpoint.step
