"""Which rows serve which objective, and how often each source of rows is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from maskwright.config.schema import Settings
from maskwright.data.corpus.store import Partition
from maskwright.data.sampling import packing, pairs
from maskwright.data.sampling.packing import Layout, Rows
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError

LM_OBJECTIVES = ("mlm", "tlm", "clm")
PAIR_OBJECTIVES = ("nsp", "sop")


@dataclass(frozen=True)
class Stream:
    """An endless series of rows from one partition, for one objective."""

    objective: str
    part: Partition
    make: Callable[[Partition, np.ndarray, Layout], Rows]
    per_epoch: Callable[[Partition, int], int]
    weight: float = 1.0

    @property
    def languages(self) -> list[str]:
        return [language for language in (self.part.group.language, self.part.group.aligned_language) if language]

    def rows(self, numbers: np.ndarray, length: int, vocabulary: Vocabulary, seed: int, languages: list[str]) -> Rows:
        """Return the rows with these numbers, each text between the special tokens that its tokenizer would add."""
        layout = Layout(length, vocabulary.ids, seed, languages)
        opened, closed = map(bool, vocabulary.frame)
        return packing.with_ends(self.make(self.part, numbers, layout), layout, opened=opened, closed=closed)


def pair_objective(settings: Settings) -> str | None:
    return next((name for name in settings.objective.names if name in PAIR_OBJECTIVES), None)


def streams(parts: Sequence[Partition], settings: Settings, *, in_pairs: bool) -> list[Stream]:
    """Return a stream for each objective and each partition that serves it.

    Objectives get equal shares of the rows; within one, partitions are drawn by size and weight.
    """
    found: list[Stream] = []
    for objective in LM_OBJECTIVES:
        if objective in settings.objective.names:
            members = _streams_of(objective, parts, settings, in_pairs)
            power = settings.objective.language_power
            sizes = [stream.part.group.weight * stream.part.num_tokens**power for stream in members]
            found += [replace(stream, weight=size / sum(sizes)) for stream, size in zip(members, sizes, strict=True)]
    return found


def _streams_of(objective: str, parts: Sequence[Partition], settings: Settings, in_pairs: bool) -> list[Stream]:
    monolingual = {part.group.language for part in parts if not part.group.aligned_language}
    members = []
    for part in parts:
        group = part.group
        if not group.aligned_language:
            if objective != "tlm":
                members.append(_monolingual(objective, part, settings, in_pairs))
        # Aligned text also serves the other objectives, if one of its languages has no text of its own.
        elif objective == "tlm" or not {group.language, group.aligned_language} <= monolingual:
            make = partial(pairs.translations, joined=objective == "tlm")
            members.append(Stream(objective, part, make, pairs.pairs_rows_per_epoch))
    return members


def _monolingual(objective: str, part: Partition, settings: Settings, in_pairs: bool) -> Stream:
    if in_pairs and objective == "mlm" and (pair := pair_objective(settings)):
        make = partial(pairs.sentence_pairs, swap=pair == "sop", short_rate=settings.objective.short_rate)
        return Stream(objective, part, make, packing.anchors_per_epoch)
    if settings.fast.unpadded:
        return Stream(objective, part, packing.windows, packing.windows_per_epoch)
    return Stream(objective, part, packing.padded, packing.anchors_per_epoch)


def check_layout(parts: Sequence[Partition], documents: int, settings: Settings) -> None:
    """Refuse objectives that this corpus cannot teach."""
    names = settings.objective.names
    pair = pair_objective(settings)
    needs_mlm = pair or "phrases" in names
    if sum(name in PAIR_OBJECTIVES for name in names) > 1 or (needs_mlm and "mlm" not in names):
        message = f"objective.names cannot be {names}: nsp, sop and phrases each go with mlm, and not with each other."
        raise InputError("bad-setting", message, "Use, for example, --set objective.names=mlm,sop.")
    if not streams(parts, settings, in_pairs=False):
        fix = "List the two files in a manifest, as `path` and `aligned`."
        raise InputError("corpus-layout", "Translation LM needs aligned files, and this corpus has none.", fix)
    if pair and (problem := _why_no_pairs(parts, documents, pair)):
        raise InputError(
            "corpus-layout",
            f"This corpus cannot teach {pair}, which compares runs of sentences: {problem}.",
            "Put a blank line between documents (and none inside them), or drop the pair task with "
            "--set objective.names=mlm.",
        )


def _why_no_pairs(parts: Sequence[Partition], documents: int, pair: str) -> str | None:
    plain = [part for part in parts if not part.group.aligned_language]
    pairable = sum(part.pairable_tokens for part in plain) / max(1, sum(part.num_tokens for part in plain))
    if pairable < 0.25:
        return f"{1 - pairable:.0%} of the text is in documents of one sentence"
    return "it is one document" if pair == "nsp" and documents < 2 else None
