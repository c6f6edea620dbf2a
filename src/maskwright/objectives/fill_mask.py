"""A masked LM's guesses for hidden words: in a user's sentence, and in validation text for the report."""

from typing import Any

import numpy as np
import torch

from maskwright.config.schema import Settings
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling.streams import Stream, streams
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext
from maskwright.training.objective import as_tensors

_SAMPLES = 8
_MOST_LANGUAGES = 30
# Shown on each side of a sample's hidden word.
_CONTEXT_TOKENS = 15


@torch.no_grad()
def guesses(
    model: Model, vocabulary: Vocabulary, text: str, top: int, language: str | None
) -> list[list[tuple[str, float]]]:
    """Return the likeliest tokens for each `[MASK]` in the text, with their probabilities."""
    ids = torch.tensor([vocabulary.tokenizer.encode(text.replace("[MASK]", vocabulary.token("mask"))).ids])
    positions = (ids[0] == vocabulary.ids["mask"]).nonzero().T
    if not positions.numel():
        raise InputError("bad-input", "The text has no [MASK].", 'Write it like "The capital of France is [MASK]."')
    if ids.numel() > model.config.max_positions:
        message = f"The text has {ids.numel()} tokens; the model reads {model.config.max_positions}."
        raise InputError("bad-input", message, "Shorten it.")
    inputs = {"ids": ids, "languages": torch.full_like(ids, model.config.language_id(language))}
    probabilities = model.lm_logits(model(inputs, positions))[0].softmax(-1)[:, : vocabulary.size]
    best = probabilities.topk(min(max(1, top), vocabulary.size))
    return [
        list(zip(map(vocabulary.text_of, tokens), chances, strict=True))
        for tokens, chances in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def validation_samples(model: Model, corpus: Corpus, settings: Settings, context: RunContext) -> list[dict[str, Any]]:
    """Return validation passages of each language with one word hidden, with the word and the three best guesses."""
    sources = streams(corpus.valid, settings, in_pairs=False)
    same_objective = [stream for stream in sources if stream.objective == sources[0].objective]
    by_language = {tuple(stream.languages): stream for stream in same_objective}
    each = max(1, _SAMPLES // len(by_language))
    chosen = list(by_language.values())[:_MOST_LANGUAGES]
    return [sample for stream in chosen for sample in _samples(model, stream, each, corpus, settings, context)]


def _samples(
    model: Model, stream: Stream, count: int, corpus: Corpus, settings: Settings, context: RunContext
) -> list[dict[str, Any]]:
    vocabulary = corpus.vocabulary
    rows = stream.rows(np.arange(count), settings.seq_len, vocabulary, 0, settings.model.languages)
    ids = rows["ids"]

    # Hide the word nearest to the middle that is a single token.
    starts_word = vocabulary.word_edges[0][ids]
    is_whole_word = starts_word & np.roll(starts_word, -1, 1) & ~vocabulary.is_special[ids]
    middle = (rows["documents"] > 0).sum(1, keepdims=True) // 2
    distances = np.abs(np.arange(settings.seq_len) - middle)
    positions = np.where(is_whole_word, distances, distances + settings.seq_len).argmin(1, keepdims=True)
    masked = ids.copy()
    np.put_along_axis(masked, positions, vocabulary.ids["mask"], 1)

    inputs = context.device.to_device(as_tensors(rows | {"ids": masked, "target_positions": positions}))
    logits = model.lm_logits(model(inputs, inputs["target_positions"]))[:, 0, : vocabulary.size]
    decode = vocabulary.tokenizer.decode
    return [
        {
            "text": _excerpt(row, position, vocabulary),
            "answer": decode([row[position]]).strip(),
            "guesses": [decode([token]).strip() for token in best],
        }
        for row, position, best in zip(
            ids.tolist(), positions[:, 0].tolist(), logits.topk(3).indices.tolist(), strict=True
        )
    ]


def _excerpt(ids: list[int], position: int, vocabulary: Vocabulary) -> str:
    """Return the whole words around a position, with `[MASK]` in its place."""
    starts_word = vocabulary.word_edges[0]
    nearby = range(max(0, position + 1 - _CONTEXT_TOKENS), min(len(ids), position + 1 + _CONTEXT_TOKENS))
    word_starts = [place for place in nearby if starts_word[ids[place]]] or [position]
    before = vocabulary.tokenizer.decode(ids[word_starts[0] : position]).strip()
    after = vocabulary.tokenizer.decode(ids[position + 1 : word_starts[-1]]).strip()
    return f"{before} [MASK] {after}"
