"""`evaluate`: a pretrained model's masked-LM loss on text."""

import os
import tempfile
from pathlib import Path

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import Paths, path_list, settings_among
from maskwright.config import consistency
from maskwright.config.request import flatten, gather, make_settings
from maskwright.files import StrPath
from maskwright.health.corpus import UNKNOWN_RATE, unknown_tokens
from maskwright.results import Evaluation
from maskwright.run.session import open_session

_MOST_TOKENS = 500_000
_TOKENS_PER_BATCH = 4096


def evaluate(
    model: StrPath,
    text: Paths | InMemory,
    *,
    seq_len: int | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    file_format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    quotes: bool | None = None,
    language: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """Measure the masked-LM loss on this text (a fixed sample of 500,000 tokens, if it has more), and the baseline."""
    flags = settings_among(locals(), "model")
    with (
        tempfile.TemporaryDirectory() as scratch,
        as_files(None, text, Path(scratch)) as (_, text),
        open_session() as session,
    ):
        given = gather(flags | {"text": path_list(text)})
        session.announce_torch()
        import torch

        from maskwright.hf.load import open_masked_lm
        from maskwright.planning import corpora
        from maskwright.tasks.pretrain import evaluation

        corpora.check_inputs(make_settings(given))
        corpora.refuse_idle_options(make_settings(given))
        source = open_masked_lm(os.fspath(model), session.log)
        inherited = flatten({"model": source.config.model_dump(), "from": source.name})
        settings = make_settings(inherited, {"max_unknown": 1}, given)
        consistency.check(settings)
        context = session.inference_context(settings)
        corpus = corpora.for_evaluation(settings, source.vocabulary, Path(scratch), context)
        if corpus.index["audit"]["unknown_rate"] > UNKNOWN_RATE:
            session.log.emit(unknown_tokens(corpus.index["audit"]))
        loaded = source.with_heads("words").to(context.device.torch_device)
        context.stage("evaluating")
        batch_size = max(1, _TOKENS_PER_BATCH // settings.seq_len)
        with torch.no_grad():
            result = evaluation.evaluate(loaded, corpus, settings, context, batch_size, step=0, tokens=_MOST_TOKENS)
    scores = result.objectives["mlm"]
    return Evaluation(result.loss, result.baseline, result.accuracy, scores["perplexity"], int(scores["targets"]))
