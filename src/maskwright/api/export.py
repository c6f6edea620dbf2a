"""`export`: a run's checkpoint as a Transformers folder."""

from pathlib import Path

from maskwright.api.status import examine
from maskwright.files import StrPath
from maskwright.hf import export_folder
from maskwright.results import Exported
from maskwright.run import output_folder
from maskwright.run.directory import verdict_at
from maskwright.run.session import open_session
from maskwright.telemetry import jsonl


def export(run: StrPath, out: StrPath, *, step: int | None = None) -> Exported:
    """Write a checkpoint as a stock Transformers folder: by default the newest, or with `keep_best` the best."""
    source = Path(run).expanduser()
    folder = Path(out).expanduser()
    with open_session() as session, output_folder.created(folder.parent):
        export_folder.require_replaceable(folder, in_run=False)
        session.log.stage("exporting the model, and checking it in Transformers")
        from maskwright.hf.export import export_checkpoint
        from maskwright.training import checkpoint_format

        checkpoint = checkpoint_format.to_export(source, session.log, step)
        verdict = ""
        if (source / jsonl.NAME).exists():
            history, _ = examine(source)
            verdict = verdict_at(history, checkpoint.step)
        export_checkpoint(checkpoint, folder.resolve(), verdict)
    return Exported(str(folder), checkpoint.step)
