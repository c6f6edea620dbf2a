"""`export`: a run's checkpoint as a Transformers folder."""

import os
from pathlib import Path

from maskwright import extras
from maskwright.api.status import examine
from maskwright.buckets import inputs, remote
from maskwright.files import StrPath
from maskwright.health.verdict import Outcome
from maskwright.hf import export_folder, hub
from maskwright.results import Exported
from maskwright.run import output_folder
from maskwright.run.directory import outcome_at
from maskwright.run.session import open_session
from maskwright.telemetry import jsonl


def export(
    run: StrPath, out: StrPath, *, step: int | None = None, onnx: bool = False, push: str | None = None
) -> Exported:
    """Write a checkpoint as a stock Transformers folder: by default the one that the run exports itself.

    `onnx` adds `model.onnx`. `push` names a repository on the Hub to upload the folder to.
    """
    source = Path(inputs.cached(os.fspath(run))).expanduser()
    folder = Path(out).expanduser()
    if onnx:
        extras.require("onnx", "--onnx")
    if push:
        hub.require_login(push)
    with open_session() as session, output_folder.created(folder.parent):
        export_folder.require_replaceable(folder, in_run=False, with_onnx=onnx)
        if remote.is_address(run):
            for name in ("checkpoints", jsonl.NAME):
                inputs.fetch(f"{str(run).rstrip('/')}/{name}", session.log, session.stop)
        session.log.stage(f"exporting the model, and checking it in Transformers{' and onnxruntime' if onnx else ''}")
        from maskwright.hf.export import export_checkpoint
        from maskwright.training import checkpoint_format

        checkpoint = checkpoint_format.to_export(source, session.log, step)
        outcome = Outcome()
        if (source / jsonl.NAME).exists():
            history, _ = examine(source)
            outcome = outcome_at(history, checkpoint.step)
        export_checkpoint(checkpoint, folder.resolve(), outcome, onnx)
        url = None
        if push:
            session.log.stage(f"pushing to {push}")
            url = hub.push(folder, export_folder.exported_files(folder), push)
    return Exported(str(folder), checkpoint.step, str(folder / export_folder.ONNX) if onnx else None, url)
