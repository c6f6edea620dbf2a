"""A pretraining run's first weights: a starting model's, or new ones with the shortcuts that its settings ask for."""

import math

import torch
from torch import Tensor

from maskwright.config.fields import TOKENIZER_KINDS
from maskwright.config.schema import Settings
from maskwright.data.corpus.audit import log_frequencies
from maskwright.data.corpus.store import Corpus
from maskwright.data.tokenizer import respelling
from maskwright.hf.load import Pretrained
from maskwright.model.attention_init import init_neighbour_heads
from maskwright.model.heads import Replaced
from maskwright.model.init import init_embeddings, init_weights, mix_in_vectors
from maskwright.model.matching_init import init_matching
from maskwright.model.model import Model
from maskwright.model.word_vectors import word_vectors
from maskwright.planning.plan import note_new_heads
from maskwright.runtime.context import RunContext
from maskwright.training.schedule import budget_in_tokens

# Counting takes about a twentieth of a budget, and the same share of the text on any hardware. The most bounds the
# memory, to under a gigabyte.
_COUNTED_PER_TRAINED = 16
_ONE_CORES_TOKENS_PER_SECOND = 12_000
_LEAST_COUNTED = 4_000_000
_MOST_COUNTED = 50_000_000


@torch.no_grad()
def initialise(
    settings: Settings, corpus: Corpus, source: Pretrained | None, context: RunContext, model: Model
) -> None:
    init_weights(model)
    if not source:
        _from_scratch(settings, corpus, context, model)
    elif settings.tokenizer in TOKENIZER_KINDS:
        _with_new_vocabulary(settings, corpus, source, context, model)
    else:
        lacking = source.load_into(model, respelling.of_added_words(source.vocabulary, corpus.vocabulary))
        note_new_heads(source, model, lacking, context.log)


def _from_scratch(settings: Settings, corpus: Corpus, context: RunContext, model: Model) -> None:
    if "replaced" in model.heads:
        # Otherwise its first, heavily weighted steps would only learn how rare replacements are.
        rate = settings.objective.mask_rate
        model.head(Replaced).detector["out"].get_parameter("bias").fill_(math.log(rate / (1 - rate)))
    if settings.fast.cooccurrence_init:
        vectors = _counted_vectors(settings, corpus, model.config.table_width, context)
        init_embeddings(model, vectors, log_frequencies(corpus.counts))
    if settings.fast.neighbour_init:
        init_neighbour_heads(model)
        if settings.fast.matching_init:
            init_matching(model, corpus.vocabulary.ids["cls"])


def _with_new_vocabulary(
    settings: Settings, corpus: Corpus, source: Pretrained, context: RunContext, model: Model
) -> None:
    old_pieces = respelling.of_new_vocabulary(source.vocabulary, corpus.vocabulary)
    note_new_heads(source, model, source.load_into(model, old_pieces), context.log)
    if not settings.fast.cooccurrence_init:
        return
    is_known = respelling.are_known(source.vocabulary, corpus.vocabulary, old_pieces)
    frequencies = torch.from_numpy(log_frequencies(corpus.counts))
    for table in model.token_tables():
        if table.ndim == 1:  # the output bias
            table[: len(frequencies)] = frequencies - frequencies.mean()
        else:
            mix_in_vectors(table, _counted_vectors(settings, corpus, table.shape[1], context), corpus.counts, is_known)


def _counted_vectors(settings: Settings, corpus: Corpus, width: int, context: RunContext) -> Tensor:
    trained = budget_in_tokens(settings, corpus.num_tokens, _ONE_CORES_TOKENS_PER_SECOND)
    counted = round(min(max(_LEAST_COUNTED, _COUNTED_PER_TRAINED * trained), _MOST_COUNTED))
    return word_vectors(corpus, width, counted, settings.fast, context.advance)
