"""`predict`: a fine-tuned model's answers for a file."""

import os
from pathlib import Path

from maskwright.api.use_model import context_for
from maskwright.config.request import flatten, gather, make_settings
from maskwright.errors import InputError
from maskwright.files import StrPath
from maskwright.results import Predictions
from maskwright.run.session import announce_torch, session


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
    """One answer for each example, in order. For trees, `phrases` adds every phrase's sentiment."""
    request = gather({name: value for name, value in locals().items() if name not in ("model", "file", "phrases")})
    with session() as log:
        announce_torch(log)
        from maskwright.hf.load import open_model
        from maskwright.tasks.finetune import registry
        from maskwright.tasks.finetune.base import run_model

        source = open_model(os.fspath(model), log)
        if not source.reading:
            fix = "Run `maskwright finetune` on it first; or, for masks, use `maskwright fill`."
            raise InputError("bad-model", f"{model} has not been fine-tuned, so it has no answers to give.", fix)
        length = {"seq_len": min(512, source.shape.max_positions or 0)}
        settings = make_settings(flatten({"model": source.shape.model_dump()}), length, source.reading, request)
        problem = registry.problem(source.labels, source.vocabulary, settings)
        named = bool(text_column or pair_column)
        items = registry.read(Path(file).expanduser(), settings, labelled=False, guesses_columns=not named)
        data = problem.encode(items)
        if data.truncated:
            log.note(f"{data.truncated:,} of {len(data.items):,} examples are truncated to {settings.seq_len} tokens.")
        context = context_for(settings, log)
        loaded = source.with_heads(problem.head).to(context.device.torch_device)
        log.stage("predicting")
        logits, _ = run_model(
            problem, loaded, data, settings, source.vocabulary.ids["pad"], settings.language, context, 32
        )
    answers = problem.answers(data, logits)
    return Predictions(
        [{key: value for key, value in answer.items() if phrases or key != "phrases"} for answer in answers]
    )
