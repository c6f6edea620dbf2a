"""`fill`: a pretrained model's guesses for masked words."""

import os

from maskwright.results import Filled, Guess
from maskwright.run.session import open_session
from maskwright.storage.files import StrPath


def fill(model: StrPath, text: str, *, top: int = 5, language: str | None = None) -> Filled:
    """Return the model's best guesses for each `[MASK]` in the text."""
    return fill_each(model, [text], top, language)[0]


def fill_each(model: StrPath, texts: list[str], top: int, language: str | None = None) -> list[Filled]:
    with open_session() as session:
        session.announce_torch()
        from maskwright.hf.load import as_masked_lm, open_model
        from maskwright.objectives.lm_validation import guesses

        source = as_masked_lm(open_model(os.fspath(model), session.log), session.log)
        loaded = source.with_heads("words")
        results = []
        for text in texts:
            session.stop.check("loading the model")
            masks = guesses(loaded, source.vocabulary, text, top, language)
            results.append(Filled(text, [[Guess(*guess) for guess in mask] for mask in masks]))
        return results
