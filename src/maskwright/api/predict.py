"""`predict`: a fine-tuned model's answers for a file."""

import os
from pathlib import Path

from maskwright.api.inputs import settings_among
from maskwright.config.request import flatten, gather, make_settings
from maskwright.errors import InputError
from maskwright.files import StrPath
from maskwright.results import Predictions
from maskwright.run.session import open_session


def predict(
    model: StrPath,
    file: StrPath,
    *,
    text_column: str | None = None,
    pair_column: str | None = None,
    phrases: bool = False,
    language: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
) -> Predictions:
    """Return one answer for each example, in order. For trees, `phrases` adds every phrase's sentiment."""
    given = gather(settings_among(locals(), "model", "file", "phrases"))
    path = Path(file).expanduser()
    with open_session() as session:
        session.announce_torch()
        from maskwright.hf.load import open_model
        from maskwright.tasks.finetune import registry
        from maskwright.tasks.finetune.adapter import predict_logits
        from maskwright.tasks.finetune.base import require_examples

        source = open_model(os.fspath(model), session.log)
        if not source.task_settings:
            fix = "Run `maskwright finetune` on it first; or, for masks, use `maskwright fill`."
            raise InputError("bad-model", f"{model} has not been fine-tuned, so it has no answers to give.", fix)
        inherited = flatten({"model": source.config.model_dump(), "seq_len": min(512, source.config.max_positions)})
        settings = make_settings(inherited, source.task_settings, given)
        task = registry.task_class(settings.task)(source.labels, source.vocabulary, settings)
        items = task.read_unlabelled(path, settings, columns_named=bool(text_column or pair_column))
        data = task.encode(require_examples(items, path))
        if data.truncated:
            share = f"{data.truncated:,} of {len(data.items):,}"
            session.log.note(f"{share} examples are truncated to {settings.seq_len} tokens.")
        context = session.inference_context(settings)
        loaded = source.with_heads(task.head).to(context.device.torch_device)
        context.stage("predicting")
        logits, _ = predict_logits(task, loaded, data, settings.language, context, batch_size=32)
    answers = task.answers(data, logits)
    if not phrases:
        for answer in answers:
            answer.pop("phrases", None)
    return Predictions(answers)
