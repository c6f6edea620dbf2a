"""Gives rows their targets: for masked LM, causal LM and repeat detection.

Every row gets the same number of target slots, so shapes are fixed.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from maskwright.config.schema import ObjectiveSettings
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.rng import uniform
from maskwright.data.tokenizer.vocabulary import Vocabulary

# With 40% masked, this hides a target's next token about as often as BERT's 15% do. More would hide it more often.
_REPULSION = 3.0


@dataclass(frozen=True)
class Masker:
    vocabulary: Vocabulary
    objective: ObjectiveSettings
    counts: np.ndarray

    def slots(self, length: int) -> int:
        """Return the most targets that a row of this length can have."""
        return min(max(1, round(self.objective.mask_rate * (length - 2))), self.objective.max_predictions or length)

    def __call__(self, rows: Rows, numbers: np.ndarray, seed: int, boost: np.ndarray | None = None) -> Rows:
        """Mask the rows' `ids`, and add `target_positions` and `targets` [rows, slots].

        `numbers` are the rows' numbers, which with `seed` decide every draw. `boost` weighs each position.
        """
        ids = rows["ids"]
        positions, used = self._choose_targets(ids, numbers, seed, boost)
        originals = np.take_along_axis(ids, positions, 1)
        masked = ids.copy()
        np.put_along_axis(masked, positions, np.where(used, self.mask_tokens(originals, numbers, seed), originals), 1)
        return rows | {"ids": masked, "target_positions": positions, "targets": np.where(used, originals, IGNORE)}

    def _choose_targets(
        self, ids: np.ndarray, numbers: np.ndarray, seed: int, boost: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each slot's position, and whether the slot is used."""
        objective = self.objective
        eligible = ~self.vocabulary.is_special[ids]
        slots = self.slots(ids.shape[1])
        budgets = np.round(objective.mask_rate * eligible.sum(1)).clip(1, slots).astype(np.int64)
        # The lowest of these exponential keys are a weighted sample without replacement.
        draws = uniform(seed, "choose", numbers[:, None], np.arange(ids.shape[1]))
        keys = -np.log(draws)
        if objective.spread_targets:  # the sooner its neighbours come, the later a token does
            keys *= np.exp(_REPULSION * (np.roll(draws, 1, 1) + np.roll(draws, -1, 1)))
        if objective.rare_word_power:
            keys *= (self.counts[ids] + 1.0) ** objective.rare_word_power
        if boost is not None:
            keys /= boost
        keys = np.where(eligible, keys, np.inf)
        if objective.whole_words or objective.max_ngram > 1:
            keys = np.where(self._choose_spans(ids, keys, budgets, numbers, seed), 0.0, np.inf)
        positions = np.argsort(keys, axis=1, kind="stable")[:, :slots]
        used = np.isfinite(np.take_along_axis(keys, positions, 1)) & (np.arange(slots) < budgets[:, None])
        return positions, used

    def mask_tokens(self, originals: np.ndarray, numbers: np.ndarray, seed: int) -> np.ndarray:
        """Return what the model is shown for each target: `[MASK]`, the token itself, or a random one."""
        slots = np.arange(originals.shape[1])
        action, choice = uniform(seed, "corrupt", numbers[:, None], slots, np.arange(2)[:, None, None])
        mask_share, keep_share, _ = self.objective.mask_keep_random
        random_ids = self._ordinary_ids[(choice * len(self._ordinary_ids)).astype(np.int64)]
        unmasked = np.where(action < mask_share + keep_share, originals, random_ids)
        return np.where(action < mask_share, self.vocabulary.ids["mask"], unmasked)

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(~self.vocabulary.is_special)

    def _choose_spans(
        self, ids: np.ndarray, keys: np.ndarray, budgets: np.ndarray, numbers: np.ndarray, seed: int
    ) -> np.ndarray:
        """Return a mask of spans of n words, with n drawn in proportion to 1/n, as ALBERT does."""
        starts_word, ends_word = self.vocabulary.word_edges
        length = ids.shape[1]
        special = self.vocabulary.is_special[ids]
        begins_word = starts_word[ids] | special if self.objective.whole_words else np.ones_like(special)
        begins_word[:, 1:] |= (ends_word[ids] | special)[:, :-1]
        odds = np.cumsum(1 / np.arange(1, self.objective.max_ngram + 1))
        draws = uniform(seed, "span", numbers[:, None], np.arange(length))
        span_lengths = 1 + odds.searchsorted(odds[-1] * draws)
        # Each row's words, then empty ones at its end.
        edges = np.sort(np.where(begins_word, np.arange(length), length), axis=1)
        word_keys = np.take_along_axis(np.pad(keys, ((0, 0), (0, 1)), constant_values=np.inf), edges, 1)
        chosen_words = _take_spans(word_keys, span_lengths, edges, budgets)
        # Pieces before a row's first word get the last of those, which is never chosen.
        return np.take_along_axis(chosen_words, begins_word.cumsum(1) - 1, 1)


def _take_spans(keys: np.ndarray, span_lengths: np.ndarray, edges: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """Return which words the spans cover [rows, words]. `edges` holds each word's first token.

    In every row at once, a span starts at each word in the order of the keys. It is shortened to fit the row's budget
    of tokens, and skipped if it overlaps another, or a word whose key is infinite.
    """
    length = keys.shape[1]
    steps = np.arange(min(length, span_lengths.max()))[:, None]
    spare = ((0, 0), (0, len(steps)))
    edges = np.pad(edges, spare, constant_values=length)
    is_special = np.pad(np.isinf(keys), spare) & (edges < length)
    taken = is_special.copy()
    # From here on a word is its place in these arrays when flat, which is the fastest to look up.
    row_starts = edges.shape[1] * np.arange(len(keys))
    order = np.argsort(keys, axis=1)
    left = budgets.copy()
    turns = np.isfinite(keys).sum(1)
    for turn in range(turns.max()):
        rows = np.flatnonzero((left > 0) & (turn < turns))
        if not len(rows):
            break
        firsts = order[rows, turn]
        words = row_starts[rows] + firsts + steps  # [steps, rows]
        tokens = edges.take(words + 1) - edges.take(words[0])
        inside = (steps < span_lengths[rows, firsts]) & (tokens <= left[rows])
        inside &= ~(inside & taken.take(words)).any(0)
        taken.put(words[inside], True)
        left[rows] -= (tokens * inside).max(0)
    return np.asarray(taken & ~is_special)


def next_tokens(rows: Rows, vocabulary: Vocabulary) -> Rows:
    """Add the targets of causal LM, in which every position predicts the token after it."""
    following = np.roll(rows["ids"], -1, 1)
    used = ~vocabulary.is_special[following] & (rows["documents"] == np.roll(rows["documents"], -1, 1))
    positions = np.broadcast_to(np.arange(following.shape[1]), following.shape)
    return rows | {"target_positions": positions, "targets": np.where(used, following, IGNORE)}


def repeat_labels(rows: Rows, vocabulary: Vocabulary) -> np.ndarray:
    """Return 1 for a token that repeats within its document, 0 for one that does not, and `IGNORE` for special ones.

    In a pair of segments, only a repeat in the other segment counts. The rows are already masked, so the labels
    say nothing about the hidden tokens.
    """
    ids = rows["ids"]
    row_numbers = np.arange(len(ids))[:, None]
    documents = row_numbers * (rows["documents"].max() + 1) + rows["documents"]
    _, groups, counts = np.unique(documents * vocabulary.size + ids, return_inverse=True, return_counts=True)
    groups = groups.reshape(ids.shape)
    repeats = counts[groups] > 1
    is_pair = rows["segments"].any(1, keepdims=True)
    if is_pair.any():
        in_second_segment = np.bincount(groups.ravel(), rows["segments"].ravel())
        in_both = (in_second_segment > 0) & (in_second_segment < counts)
        repeats = np.where(is_pair, in_both[groups], repeats)
    return np.where(vocabulary.is_special[ids], IGNORE, repeats)
