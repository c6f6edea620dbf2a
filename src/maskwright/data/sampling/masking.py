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
        keys = -np.log(uniform(seed, "choose", numbers[:, None], np.arange(ids.shape[1])))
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
        special = self.vocabulary.is_special[ids]
        begins_word = starts_word[ids] | special if self.objective.whole_words else np.ones_like(special)
        begins_word[:, 1:] |= (ends_word[ids] | special)[:, :-1]
        odds = np.cumsum(1 / np.arange(1, self.objective.max_ngram + 1))
        draws = uniform(seed, "span", numbers[:, None], np.arange(ids.shape[1]))
        span_lengths = 1 + odds.searchsorted(odds[-1] * draws)
        chosen = np.zeros_like(special)
        for row, budget in enumerate(budgets.tolist()):
            word_starts = np.flatnonzero(begins_word[row])
            order = np.argsort(keys[row, word_starts], kind="stable").tolist()
            edges = [*word_starts.tolist(), ids.shape[1]]
            taken = special[row, word_starts].tolist()
            for start, end in _spans_in_row(order, span_lengths[row].tolist(), edges, taken, budget):
                chosen[row, start:end] = True
        return np.asarray(chosen)


def _spans_in_row(
    order: list[int], span_lengths: list[int], edges: list[int], taken: list[bool], budget: int
) -> list[tuple[int, int]]:
    """Start a span at each word in turn, shortened to fit the budget of tokens, and skipped if it overlaps another.

    `edges` holds each word's first token, and the row's end. Returns the spans in tokens.
    """
    spans = []
    for word in order:
        end = min(word + span_lengths[word], len(taken))
        while end > word and edges[end] - edges[word] > budget:
            end -= 1
        if end > word and not any(taken[word:end]):
            taken[word:end] = [True] * (end - word)
            spans.append((edges[word], edges[end]))
            budget -= edges[end] - edges[word]
            if not budget:
                break
    return spans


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
