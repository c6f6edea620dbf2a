"""Holds out validation examples from a training file, apart from their copies, and measures what two files share."""

import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import rensa

from maskwright.data.sampling.rng import hashed
from maskwright.tasks.base import Task, normalised
from maskwright.tasks.dataset import CHUNK_ITEMS

# Guesses. A small file gives a larger share, toward so many items. The most give an accuracy to about a point.
_SHARES = (0.1, 0.2)
_WANTED_ITEMS = 100
_MOST_ITEMS = 5000
# A side of a pair that so many items have is a template, such as a fixed question, and tells nothing about any of them.
_TEMPLATE_SHARE = 0.05
_TEMPLATE_ITEMS = 10
# A text of so many words does not recur inside another by chance. The upper bound limits the work.
_EXCERPT_WORDS = range(5, 61)
Beat = Callable[[], None]
# Near copies have about this share of their 5-grams in common, as two sentences of 15 words have that differ in one.
# The hashes estimate it to within 0.04. With these bands, such a pair is compared with a chance of 99.5%.
_GRAM = 5
_LEAST_SIMILARITY = 0.78
_HASHES = 128
_BANDS = 16
_ROWS = 5
_LONGEST_TEXT = 20_000
_NO_PUNCTUATION = str.maketrans(string.punctuation, " " * len(string.punctuation))


class Split(NamedTuple):
    train: list[Any]
    valid: list[Any]
    # Where the validation items stood among all.
    places: list[int]
    # Whether the items are so alike, or so linked, that only exact copies could be kept on one side.
    may_overlap: bool = False


class Overlap(NamedTuple):
    """How many validation items are `copies` of a training item, and how many others are `near` one or share a side."""

    copies: int
    near: int
    first_line: int | None


def split(items: list[Any], task: type[Task], beat: Beat = lambda: None) -> Split:
    """Hold out a share that is balanced by stratum, the same for any seed, and has no text that training has."""
    share = min(float(np.clip(_WANTED_ITEMS / sum(map(task.cases, items)), *_SHARES)), _MOST_ITEMS / len(items))
    wanted = share * len(items)
    sides = _sides(items, task)

    def attempt(groups: list[list[int]], largest: float) -> Split | None:
        groups = [group for group in groups if len(group) <= largest]
        available = sum(map(len, groups))
        valid = _held_out(items, task, groups, wanted / available) if available >= 2 * wanted else set()
        return divided(items, valid) if len(valid) >= wanted / 2 else None

    def with_sides_apart() -> Split | None:
        return attempt(_groups(len(items), _equal(sides)), 1.5 * wanted)

    # Near copies can chain up whole topics, and a score on a few of those would say little about the rest.
    small = max(3, wanted / 3)
    found = attempt(_related(sides, beat), small)
    if not found and (keys := _without_templates(sides)) != sides:
        found = with_sides_apart() or attempt(_related(keys, beat), small)
    if found:
        return found
    return (with_sides_apart() or split_by_keys(items, task, share))._replace(may_overlap=True)


def split_by_keys(items: list[Any], task: type[Task], share: float = _SHARES[0]) -> Split:
    """Hold out a share, and keep only exact copies together. Runs with `sampling: 1` have this split."""
    links = _equal([[normalised(key) for key in task.keys(item)] for item in items])
    return divided(items, _held_out(items, task, _groups(len(items), links), min(share, _MOST_ITEMS / len(items))))


def divided(items: list[Any], held_out: set[int]) -> Split:
    places = [at for at in range(len(items)) if at in held_out]
    return Split([item for at, item in enumerate(items) if at not in held_out], [items[at] for at in places], places)


def overlap(train: list[Any], valid: list[Any], task: type[Task], beat: Beat) -> Overlap:
    known = {_whole(item, task) for item in train}
    copies = {at for at, item in enumerate(valid) if _whole(item, task) in known}
    keys = _without_templates(_sides([*train, *valid], task))
    trained_on = {key for own in keys[: len(train)] for key in own}
    alike = _alike(list(dict.fromkeys(chain(*keys))), beat)
    tainted = trained_on | {text for pair in alike if not trained_on.isdisjoint(pair) for text in pair}
    touched = copies | {at for at, own in enumerate(keys[len(train) :]) if not tainted.isdisjoint(own)}
    return Overlap(len(copies), len(touched - copies), valid[min(touched)].line if touched else None)


def _whole(item: Any, task: type[Task]) -> int:
    return hash(tuple(sorted(map(normalised, task.texts(item)))))


def _sides(items: list[Any], task: type[Task]) -> list[list[str]]:
    return [[normalised(text) for text in task.texts(item)] for item in items]


def _without_templates(sides: list[list[str]]) -> list[list[str]]:
    counts = Counter(text for texts in sides for text in set(texts))
    most = max(_TEMPLATE_ITEMS, _TEMPLATE_SHARE * len(sides))
    return [[text for text in texts if counts[text] <= most] or ["\n".join(sorted(texts))] for texts in sides]


def _related(keys: list[list[str]], beat: Beat) -> list[list[int]]:
    """Return the groups of linked items that may be held out.

    A text of a few words may recur by chance. It joins the one group that has it, or else stays in training.
    """
    groups = _groups(len(keys), _links(keys, beat))
    singles = [
        (number, keys[index][0]) for number, group in enumerate(groups) for index in group if len(keys[index]) == 1
    ]
    sources: dict[int, set[int]] = defaultdict(set)
    for part, whole in excerpts([text for _, text in singles], range(1, _EXCERPT_WORDS.start), beat):
        own, other = singles[part][0], singles[whole][0]
        is_long = singles[whole][1].count(" ") + 1 >= _EXCERPT_WORDS.start
        if is_long and own != other and len(sources[own]) < 2:
            sources[own].add(other)
    joined = _groups(len(groups), ((own, min(others)) for own, others in sources.items() if len(others) == 1))
    common = {own for own, others in sources.items() if len(others) > 1}
    return [[index for number in numbers for index in groups[number]] for numbers in joined if {*numbers} - common]


def _links(keys: list[list[str]], beat: Beat) -> Iterator[tuple[int, int]]:
    """Yield pairs of items that have one of their texts in common, exactly, nearly or as a part."""
    yield from _equal(keys)
    owners = {key: index for index, own in enumerate(keys) for key in own}
    yield from ((owners[one], owners[other]) for one, other in _alike(list(owners), beat))


def _alike(texts: list[str], beat: Beat) -> Iterator[tuple[str, str]]:
    for one, other in chain(near_copies(texts, beat), excerpts(texts, _EXCERPT_WORDS, beat)):
        yield texts[one], texts[other]


def _equal(keys: Sequence[list[str]]) -> Iterator[tuple[int, int]]:
    first_with_key: dict[str, int] = {}
    for index, own in enumerate(keys):
        yield from ((first_with_key.setdefault(key, index), index) for key in own)


def _groups(count: int, links: Iterator[tuple[int, int]]) -> list[list[int]]:
    """Return the indices in groups that the links connect."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    linked = DisjointSet(range(count))
    for link in links:
        linked.merge(*link)
    groups = defaultdict(list)
    for index in range(count):
        groups[linked[index]].append(index)
    return list(groups.values())


def _held_out(items: list[Any], task: type[Task], groups: list[list[int]], share: float) -> set[int]:
    """Return this share of the groups' items, in whole groups, from each stratum in proportion."""
    strata = [task.stratum(items[group[0]]) for group in groups]
    draws = hashed("holdout", np.arange(len(groups))).tolist()
    groups_left = Counter(strata)
    # With few strata, they are classes, and training must see each.
    keeps_one = len(groups_left) <= len(groups) / 2
    held_out: set[int] = set()
    seen = 0
    for index in sorted(range(len(groups)), key=lambda index: (strata[index], draws[index])):
        group = groups[index]
        seen += len(group)
        is_due = len(held_out) + len(group) / 2 <= share * seen
        if is_due and not (keeps_one and groups_left[strata[index]] == 1):
            held_out.update(group)
            groups_left[strata[index]] -= 1
    return held_out


def near_copies(texts: Sequence[str], beat: Callable[[], None]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices of texts that are nearly the same, by MinHash (Broder, 1997) of character 5-grams."""
    count = len(texts)
    bands = np.empty((count, _BANDS), np.uint32)
    last_bytes = np.empty((count, _HASHES), np.uint8)
    for index, text in enumerate(texts):
        minhash = rensa.RMinHash(_HASHES, 0)
        minhash.update(_grams(text))
        signature = np.array(minhash.digest(), np.uint32)
        bands[index] = signature[: _ROWS * _BANDS].reshape(_ROWS, _BANDS).sum(0, np.uint32)
        last_bytes[index] = signature.astype(np.uint8)
        if index % CHUNK_ITEMS == 0:
            beat()
    for number, band in enumerate(bands.T):
        # A text meets only its neighbours in a random order, which bounds the work where thousands are alike.
        order = np.lexsort((hashed("copies", number, np.arange(count)), band))
        pairs = np.stack([order[:-1], order[1:]], 1)[band[order[:-1]] == band[order[1:]]]
        similarity = (last_bytes[pairs[:, 0]] == last_bytes[pairs[:, 1]]).mean(1)
        yield from pairs[similarity >= _LEAST_SIMILARITY].tolist()
        beat()


def excerpts(texts: Sequence[str], lengths: range, beat: Callable[[], None]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices: of a text of so many words, and of one that has it, as a sentence has its phrases."""
    by_hash: dict[int, int] = {}
    lengths_by_opening: dict[int, set[int]] = defaultdict(set)
    for index, text in enumerate(texts):
        words = tuple(_plain(text).split())
        if len(words) in lengths:
            by_hash[hash(words)] = index
            lengths_by_opening[hash(words[: lengths.start])].add(len(words))
    for index, text in enumerate(texts if by_hash else ()):
        words = tuple(_plain(text).split())
        for start in range(len(words) - lengths.start + 1):
            for length in lengths_by_opening.get(hash(words[start : start + lengths.start]), ()):
                if (part := by_hash.get(hash(words[start : start + length]), index)) != index:
                    yield part, index
        if index % CHUNK_ITEMS == 0:
            beat()


def _plain(text: str) -> str:
    """Return a text without case and punctuation, unless that is all it has."""
    return normalised(text[:_LONGEST_TEXT].translate(_NO_PUNCTUATION)) or text[:_LONGEST_TEXT]


def _grams(text: str) -> list[str]:
    plain = _plain(text)
    return [plain[at : at + _GRAM] for at in range(max(1, len(plain) - _GRAM + 1))]
