"""`export`: a run's checkpoint as a Transformers folder."""

from pathlib import Path

from maskwright.api.status import examine
from maskwright.files import StrPath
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
        session.log.stage("exporting the model, and checking it in Transformers")
        from maskwright.hf.export import export_checkpoint, is_ours
        from maskwright.training import checkpoint_format

        checkpoint = checkpoint_format.to_export(source, session.log, step)
        if folder.is_file():
            output_folder.refuse_to_overwrite(folder.parent, [folder.name])
        if folder.exists() and not is_ours(folder):
            output_folder.refuse_to_overwrite(folder, sorted(path.name for path in folder.iterdir()))
        verdict = ""
        if (source / jsonl.NAME).exists():
            history, _ = examine(source)
            verdict = verdict_at(history, checkpoint.step)
        export_checkpoint(checkpoint, folder.resolve(), verdict)
    return Exported(str(folder), checkpoint.step)
