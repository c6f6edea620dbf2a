"""What a corpus is built from, and the hashes that tell whether that has changed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maskwright.config.schema import ReadingSettings
from maskwright.data.readers.sources import Source, stamps
from maskwright.data.tokenizer import added_words
from maskwright.data.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class CorpusSpec:
    """What to build. Without `valid`, documents of `train` are held out; without `vocabulary`, one is trained."""

    train: Sequence[Source]
    valid: Sequence[Source]
    options: ReadingSettings
    vocabulary: Vocabulary | None
    # For a run that has not started: an earlier such corpus in the folder may go, but never one from `prepare`.
    replaces: bool = False
    # To add to the vocabulary. None if `options` ask for none, or if `vocabulary` has them already.
    words: added_words.Words | None = None

    def settings(self) -> dict[str, Any]:
        """Return everything but the text that decides the result."""
        names = set(ReadingSettings.model_fields) - {"workers", "max_unknown"}
        values = self.options.model_dump(include=names)
        return values | {"tokenizer": self.vocabulary.fingerprint} if self.vocabulary else values

    def choices(self) -> dict[str, Any]:
        """Return the settings without their defaults, so that a later release's new option changes no stamp."""
        values = self.settings()
        if self.options.add_words and self.vocabulary:  # a resumed run knows only the extended one
            del values["tokenizer"]
        return {name: value for name, value in values.items() if value != ReadingSettings.model_fields[name].default}

    def additions(self) -> str | None:
        """Return a hash of the words to add and of the tokenizer that gets them, which `choices` leaves out."""
        return json_digest([self.words, self.settings()["tokenizer"]]) if self.words else None

    def stamp(self) -> str:
        """Return a hash that shows, without reading the files, that nothing has changed."""
        return json_digest([stamps(self.train), stamps(self.valid), self.choices()])


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
