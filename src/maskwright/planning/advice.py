"""Says which start suits a pretraining run's text: a published model, one with a new vocabulary, or none.

docs/adapting.md has the comparison that this rests on.
"""

import numpy as np

from maskwright import units
from maskwright.config.fields import TOKENIZER_KINDS
from maskwright.config.schema import ResolvedSettings
from maskwright.data.corpus.store import Corpus
from maskwright.data.tokenizer import respelling
from maskwright.hf.load import Pretrained
from maskwright.planning.auto import Resources

# Guesses, and low ones: BERT saw 3B words of text 40 times.
_TOKENS_TO_RIVAL_PUBLISHED = 1e9
_TEXT_TO_RIVAL_PUBLISHED = 1e8
# A model knows a text if its vocabulary has this share of it as whole tokens. BERT's has 79% of biomedical abstracts,
# and 23% of Yoruba.
_KNOWN_SHARE = 0.6
# Signs that a tokenizer was made for other text. Both are guesses.
_MOST_LOST = 0.01
_LEAST_CHARACTERS_PER_TOKEN = 3.0


def on_starting_point(
    settings: ResolvedSettings, corpus: Corpus, source: Pretrained | None, resources: Resources
) -> str | None:
    """Return a note, if another start would probably give a better model."""
    if not source:
        return _for_a_small_run(settings, resources)
    if settings.tokenizer in TOKENIZER_KINDS:
        return _for_a_new_vocabulary(corpus, source)
    return None if settings.embeds else _for_a_foreign_text(corpus, source)


def _for_a_small_run(settings: ResolvedSettings, resources: Resources) -> str | None:
    tokens = resources.planned_tokens(settings)
    if tokens >= _TOKENS_TO_RIVAL_PUBLISHED and resources.corpus_tokens >= _TEXT_TO_RIVAL_PUBLISHED:
        return None
    return (
        f"This run trains on roughly {units.count(float(f'{tokens:.1g}'))} tokens, from a corpus of "
        f"{units.count(resources.corpus_tokens)}. Published encoders have seen billions: if one knows your kind of "
        "text, continuing it with --from will very likely fine-tune better. If none does, a new model is the best way."
    )


def _for_a_new_vocabulary(corpus: Corpus, source: Pretrained) -> str:
    old, new = source.vocabulary, corpus.vocabulary
    is_known = respelling.are_known(old, new, respelling.of_new_vocabulary(old, new))
    share = np.average(is_known, weights=corpus.counts * [len(new.text_of(token)) for token in range(new.size)])
    facts = f"{source.name} has {share:.0%} of this text as whole tokens; the others start from their old pieces."
    if share >= _KNOWN_SHARE and not new.is_alphabet:
        return f"{facts} So it knows the language, and will probably do as well with its own (drop --tokenizer)."
    return f"{facts} This suits the text better than its own vocabulary. Also compare a new model (drop --from)."


def _for_a_foreign_text(corpus: Corpus, source: Pretrained) -> str | None:
    audit = corpus.index["audit"]
    if audit["lost_rate"] > _MOST_LOST:
        fault = f"loses {audit['lost_rate']:.0%} of this text's characters"
    elif audit["characters_per_token"] < _LEAST_CHARACTERS_PER_TOKEN:
        fault = f"cuts this text into pieces of {audit['characters_per_token']:.1f} characters"
    else:
        return None
    return (
        f"The tokenizer of {source.name} {fault}. Unless that model was trained on such text, a new one will probably "
        "fine-tune better (drop --from); the next best is a new vocabulary for it (add --tokenizer bpe)."
    )
