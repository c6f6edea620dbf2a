"""`evaluate` and `fill`: trying a pretrained model on text."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.config.request import flatten, gather, make_settings
from maskwright.config.schema import Settings
from maskwright.errors import InputError
from maskwright.files import StrPath
from maskwright.health.corpus import UNKNOWN_RATE, unknown_tokens
from maskwright.results import Evaluation, Filled, Guess
from maskwright.run.session import Paths, announce_torch, listed, session
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.log import Log

if TYPE_CHECKING:
    from maskwright.training.task import RunContext

_MOST_TOKENS = 500_000


def context_for(settings: Settings, log: Log) -> "RunContext":
    from maskwright.runtime import device
    from maskwright.training.task import RunContext

    world = ProcessGroup()
    return RunContext(
        device.open_device(device.choose_kind(settings.device, log, insist=False), settings, world), world, log
    )


def evaluate(
    model: StrPath,
    text: Paths,
    *,
    seq_len: int | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    language: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """The masked-LM loss on this text (a fixed sample of 500,000 tokens, if it has more), beside the baseline."""
    request = gather({name: value for name, value in locals().items() if name != "model"} | {"text": listed(text)})
    with session() as log, tempfile.TemporaryDirectory() as scratch:
        announce_torch(log)
        import torch

        from maskwright.config import consistency
        from maskwright.data.corpus import build
        from maskwright.data.readers.sources import find_sources
        from maskwright.hf.load import open_model
        from maskwright.planning import corpora
        from maskwright.tasks.pretrain import evaluation

        corpora.check_inputs(make_settings(request))
        source = open_model(os.fspath(model), log)
        settings = make_settings(
            flatten({"model": source.shape.model_dump(), "from": source.name, "max_unknown": 1}), request
        )
        consistency.check(settings)
        context = context_for(settings, log)
        if corpora.prepared_folder(settings.text):
            corpus = corpora.obtain(settings, source.vocabulary, Path(scratch), log, context.world, replaces=True)
        else:
            order = build.CorpusSpec([], find_sources(settings.text, language, log), settings, source.vocabulary)
            corpus = build.build(order, Path(scratch), log, context.world)
        if corpus.index["audit"]["unknown_rate"] > UNKNOWN_RATE:
            log.emit(unknown_tokens(corpus.index["audit"]))
        loaded = source.with_heads("words").to(context.device.torch_device)
        log.stage("evaluating")
        with torch.no_grad():
            result = evaluation.evaluate(
                loaded, corpus, settings, context, max(1, 4096 // settings.seq_len), 0, _MOST_TOKENS
            )
    scores = result.objectives["mlm"]
    return Evaluation(result.loss, result.baseline, result.accuracy, scores["perplexity"], int(scores["targets"]))


def fill(model: StrPath, text: str, *, top: int = 5, language: str | None = None) -> Filled:
    """The model's best guesses for each `[MASK]` in the text."""
    with session() as log:
        announce_torch(log)
        return fill_all(os.fspath(model), [text], top, language, log)[0]


def fill_all(name: str, texts: list[str], top: int, language: str | None, log: Log) -> list[Filled]:
    import torch

    from maskwright.hf.load import open_model

    source = open_model(name, log)
    vocabulary, model, results = source.vocabulary, source.with_heads("words"), []
    for text in texts:
        ids = torch.tensor([vocabulary.tokenizer.encode(text.replace("[MASK]", vocabulary.token("mask"))).ids])
        positions = (ids == vocabulary.ids["mask"]).nonzero()[None, :, 1]
        if not positions.numel():
            raise InputError("bad-input", "The text has no [MASK].", 'Write it like "The capital of France is [MASK]."')
        if ids.numel() > (limit := source.shape.max_positions or 0):
            raise InputError("bad-input", f"The text has {ids.numel()} tokens; the model reads {limit}.", "Shorten it.")
        inputs = {"ids": ids, "languages": torch.full_like(ids, source.shape.language_id(language))}
        with torch.no_grad():
            chances = model.word_logits(model.encoder(inputs, positions))[0].softmax(-1)[:, : vocabulary.size]
        best = chances.topk(min(max(1, top), vocabulary.size))
        masks = [
            [Guess(vocabulary.text_of(token), chance) for token, chance in zip(tokens, values, strict=True)]
            for tokens, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
        results.append(Filled(text, masks))
    return results
