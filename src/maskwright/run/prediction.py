"""`predict` on a file: reads it a chunk at a time, and gives each answer its line and its kept columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from maskwright.config.request import Request, make_settings
from maskwright.config.schema import Settings
from maskwright.data.readers import detect, records, squad
from maskwright.data.readers.columns import named_column
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.errors import InputError
from maskwright.hf.description import Description
from maskwright.inference import input_files
from maskwright.inference.onnx_backend import OnnxModel
from maskwright.inference.predictor import Predictor, open_source
from maskwright.run.session import Session, open_session
from maskwright.tasks import registry
from maskwright.tasks.base import Options, Task, no_examples
from maskwright.tasks.examples import note_remarks


def predictor_for(source: Description, settings: Settings, session: Session) -> Predictor:
    """Return a command's predictor. Unlike `load`'s, it may set the process up for its device."""
    device = None if isinstance(source, OnnxModel) else session.inference_context(settings).device
    return Predictor(source, settings, device)


def answers(model: str, path: Path, given: Request, options: Options, keep: Sequence[str]) -> Iterator[dict[str, Any]]:
    with open_session() as session:
        log = session.log
        log.stage(f"loading {model}")
        source = open_source(model, given, log)
        settings = source.settings(given)
        predictor = predictor_for(source, settings, session)
        registry.refuse_idle_settings(predictor.task, make_settings(given))
        task = predictor.codec.asked(options)
        file = input_files.inspect_unlabelled(source, path, "valid", given)
        detect.refuse_idle_options([file], settings)
        note_remarks(file, log)
        if not keep and file.format in ("folder", "brat"):  # whose answers have no line to be known by
            keep = ["file"]
        kept = _KeptColumns(file, keep, task)
        context = session.alone
        log.stage("predicting", unit="rows")
        count = 0
        truncated = 0
        for items in task.chunks(input_files.unlabelled(source, file, given)):
            data = task.encode(items)
            count += len(items)
            truncated += data.truncated
            for item, prediction in zip(items, predictor.run(task, data, context.advance), strict=True):
                answer = task.answer(item, prediction) | ({"line": item.line} if item.line else {})
                yield kept.before(answer, item) if keep else answer
        if not count:
            raise no_examples(file)
        if truncated:
            remedy = " --windows reads them whole." if task.head == "sequence" and not settings.windows else ""
            log.note(f"{truncated:,} of {count:,} examples were truncated to {settings.seq_len} tokens.{remedy}")
        for finding in file.findings.values():
            log.emit(finding)


class _KeptColumns:
    """Reads a table a second time, in step with its items. Any other file has one column, its `text`."""

    def __init__(self, file: InputFile, names: Sequence[str], task: Task) -> None:
        self.records: Iterator[Record] | None = None
        columns = ["text"]
        if task.head == "span" and "paragraphs" in file.columns:  # whose records are whole articles
            self.records = squad.entries(file)
            columns = ["id", "question", "context"]
        elif file.columns and names:
            self.records = records.records(file, with_times=True)
            first = next(records.records(file, with_times=True), None)
            columns = list(dict.fromkeys([*file.columns, *(first.fields if first else ())]))
        self.names = [named_column(name, columns, file.path, "--keep") for name in names]
        self.task = task

    def before(self, answer: dict[str, Any], item: Any) -> dict[str, Any]:
        fields = {"text": self.task.texts(item)[0]}
        if self.records:  # readers that skip rows give their items a `place`
            fields = next(
                record.fields for record in self.records if record.place == getattr(item, "place", record.place)
            )
        kept = {name: fields.get(name) for name in self.names}
        # These are the input's own.
        if clash := kept.keys() & answer.keys() - {"id", "text", "tokens"}:
            message = f"--keep {min(clash)} cannot apply: each answer has a {min(clash)!r} of its own."
            raise InputError("bad-setting", message, "Rename that column; or, to score the model, run `evaluate`.")
        return kept | {name: value for name, value in answer.items() if name not in kept}
