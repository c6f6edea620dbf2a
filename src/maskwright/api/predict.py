"""`predict`: a fine-tuned model's answers for a file."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import are_paths, keywords_of, one_path
from maskwright.config.request import gather, make_settings
from maskwright.errors import InputError, nearest
from maskwright.results import Predictions
from maskwright.run.session import open_session
from maskwright.storage import files
from maskwright.storage.files import StrPath


@keywords_of("predict")
def predict(
    model: StrPath, file: StrPath | InMemory, *, phrases: bool = False, prompt: str | None = None, **settings: Any
) -> Predictions:
    """Return one answer for each example, in order. For trees, `phrases` adds every phrase's sentiment.

    A list is one of texts, of pairs of texts, or of dicts. An embedding model answers with vectors. `prompt` says
    whether the texts are each a `query` or a `document`.
    """
    if isinstance(file, str) and not are_paths([file]):
        file = [file]
    if isinstance(file, list | tuple | Iterator):
        file = list(map(_as_record, file))
        if not file:
            return Predictions([])
    with files.temporary_folder() as scratch, as_files(None, file, scratch) as (_, path):
        return Predictions(list(stream_answers(model, one_path(path), phrases, prompt, **settings)))


def _as_record(row: Any) -> Any:
    """Name a text or a pair, so that even single words need no guessing."""
    if type(row) in (list, tuple) and len(row) == 2:
        return {"text1": row[0], "text2": row[1]}
    return row if isinstance(row, Collection) and not isinstance(row, str) else {"text": row}


def stream_answers(
    model: StrPath, file: StrPath, phrases: bool, prompt: str | None, **options: Any
) -> Iterator[dict[str, Any]]:
    """Yield the answers as they are computed, holding only a chunk of the file at a time."""
    given = gather(options)
    with open_session() as session:
        log = session.log
        session.announce_torch()
        from maskwright.data.readers import detect
        from maskwright.hf.load import open_model
        from maskwright.objectives.supervised import predict_logits
        from maskwright.planning import inference
        from maskwright.tasks import registry
        from maskwright.tasks.base import no_examples
        from maskwright.tasks.dataset import chunks
        from maskwright.tasks.embed import Embed
        from maskwright.tasks.examples import note_remarks

        source = open_model(os.fspath(model), log)
        if not source.task_settings:
            fix = "Run `maskwright finetune` on it first; or, for masks, use `maskwright fill`."
            raise InputError("bad-model", f"{model} has not been fine-tuned, so it has no answers to give.", fix)
        settings = inference.settings_for(source, given)
        task = registry.task_class(settings.task)(source.labels, source.vocabulary, settings)
        registry.refuse_idle_settings(str(settings.task), make_settings(given))
        if phrases and task.head != "phrases":
            raise InputError("bad-setting", f"--phrases cannot apply: the task is {settings.task}.", "Drop it.")
        if isinstance(task, Embed):
            prompts = ["query", "document", *settings.embedding.prompts_by_name]
            if prompt and prompt not in prompts:
                raise InputError("bad-setting", f"{model} has no prompt {prompt!r}.", nearest(prompt, prompts))
            task.prompt_name = prompt
        elif prompt:
            raise InputError("bad-setting", f"--prompt cannot apply: the task is {settings.task}.", "Drop it.")

        path = Path(file).expanduser()
        inspected = detect.inspect(path, settings, task.unlabelled_use, "valid", registry.named_columns(settings))
        detect.refuse_idle_options([inspected], settings)
        note_remarks(inspected, log)
        items = task.read_unlabelled(inspected, settings, "text_column" in given or "pair_column" in given)
        context = session.inference_context(settings)
        loaded = source.with_heads(task.head).to(context.device.torch_device)
        context.stage("predicting")
        count = 0
        truncated = 0
        for chunk in chunks(items):
            data = task.encode(chunk)
            count += len(chunk)
            truncated += data.truncated
            logits, _ = predict_logits(task, loaded, data, settings.language, context, batch_size=32)
            for item, answer in zip(chunk, task.answers(data, logits), strict=True):
                if not phrases:
                    answer.pop("phrases", None)
                yield answer | {"line": item.line} if item.line else answer
        if not count:
            raise no_examples(inspected)
        if truncated:
            log.note(f"{truncated:,} of {count:,} examples were truncated to {settings.seq_len} tokens.")
        for finding in inspected.findings.values():
            log.emit(finding)
