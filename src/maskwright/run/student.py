"""Ends a distilling run: makes the student's int8 export, and compares both with the teacher."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from maskwright import extras
from maskwright.errors import MaskwrightError
from maskwright.health.verdict import Outcome
from maskwright.hf.export import export_model
from maskwright.hf.load import Pretrained
from maskwright.inference import tradeoff
from maskwright.planning.plan import Rival
from maskwright.run.directory import INT8, RunDirectory
from maskwright.runtime.context import RankContext
from maskwright.storage import export_folder, files
from maskwright.telemetry.events import Finding

# An ONNX graph cannot be had, and the run is none the worse for it.
_WITHOUT_INT8 = ("missing-extra", "export-mismatch", "bad-model", "int8-refused")


def lacks_int8(directory: RunDirectory) -> bool:
    """Say whether a finished student could have an export in int8, and has none."""
    measured = directory.history.tradeoff
    is_possible = not (extras.missing("onnx") or (measured and measured.int8_refusal))
    return is_possible and not (directory.path / INT8 / export_folder.ONNX_INT8).exists()


def compare(
    student: Pretrained, teacher: Rival, directory: RunDirectory, outcome: Callable[[], Outcome], context: RankContext
) -> None:
    """Log the trade-off, and leave the export in int8 if it passes its check. `outcome` follows the log."""
    history = directory.history
    assert history.exported
    held_out = teacher.held_out._replace(metric=next(iter(history.exported.metrics)))
    # Only the head from before any refit can be scored on the held-out examples.
    scored = student.before_refit or student
    entrants = {
        "teacher": tradeoff.in_torch(teacher.source, teacher.predictions),
        "student": tradeoff.in_torch(scored),
    }

    def check_int8(draft: Path) -> Outcome:
        measured = tradeoff.measure(entrants | {"int8": tradeoff.in_int8(draft)}, held_out, context)
        context.log.emit(measured)
        if measured.int8_refusal:
            raise MaskwrightError(
                "int8-refused", measured.int8_refusal, "Serve the student in fp32, as --onnx exports it."
            )
        return outcome()

    folder = directory.path / INT8
    try:
        extras.require("onnx", "The export in int8, which repeating the command then makes,")
        context.stage("exporting the student in int8")
        export = partial(export_model, outcome=Outcome(), stop=context.stop, with_onnx=True)
        if scored is not student:
            with files.temporary_folder() as scratch:
                export(scored, scratch / INT8, check_int8=check_int8)
        export(student, folder, check_int8=check_int8 if scored is student else lambda _: outcome())
    except MaskwrightError as error:
        if error.code not in _WITHOUT_INT8:
            raise
        export_folder.remove(folder)  # of a shorter run
        context.log.emit(Finding("no-int8", "info", error.message, error.fix, history.step))
    else:
        for finding in history.withdrawal("no-int8", "The export in int8 has since been made."):
            context.log.emit(finding)
    if not history.tradeoff:
        context.log.emit(tradeoff.measure(entrants, held_out, context))
