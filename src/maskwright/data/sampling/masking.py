"""Choosing the tokens to predict, and hiding them. Every row gets the same number of slots, so shapes are fixed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from maskwright.config.schema import Objective
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.rng import uniform
from maskwright.data.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Masker:
    vocabulary: Vocabulary
    objective: Objective
    counts: np.ndarray

    def slots(self, length: int) -> int:
        return min(max(1, round(self.objective.mask_rate * (length - 2))), self.objective.max_predictions or length)

    def __call__(self, rows: Rows, numbers: np.ndarray, seed: int, boost: np.ndarray | None = None) -> Rows:
        """Adds `target_positions` and `targets` [rows, slots], and corrupts `ids`. `boost` weighs each position."""
        ids = rows["ids"]
        eligible = ~self.vocabulary.is_special[ids]
        slots = self.slots(ids.shape[1])
        budgets = np.round(self.objective.mask_rate * eligible.sum(1)).clip(1, slots).astype(np.int64)
        # An exponential race: the lowest keys are a weighted sample without replacement.
        keys = -np.log(uniform(seed, "choose", numbers[:, None], np.arange(ids.shape[1])))
        if self.objective.rare_word_power:
            keys *= (self.counts[ids] + 1.0) ** self.objective.rare_word_power
        keys = np.where(eligible, keys if boost is None else keys / boost, np.inf)
        if self.objective.whole_words or self.objective.max_ngram > 1:
            keys = np.where(self._spans(ids, keys, budgets, numbers, seed), 0.0, np.inf)
        positions = np.argsort(keys, axis=1, kind="stable")[:, :slots]
        used = np.isfinite(np.take_along_axis(keys, positions, 1)) & (np.arange(slots) < budgets[:, None])
        originals = np.take_along_axis(ids, positions, 1)

        action, choice = uniform(seed, "corrupt", numbers[:, None], np.arange(slots), np.arange(2)[:, None, None])
        masked, kept, _ = self.objective.mask_keep_random
        random_ids = self._ordinary[(choice * len(self._ordinary)).astype(np.int64)]
        shown = np.where(
            action < masked, self.vocabulary.ids["mask"], np.where(action < masked + kept, originals, random_ids)
        )
        corrupted = ids.copy()
        np.put_along_axis(corrupted, positions, np.where(used, shown, originals), 1)
        return rows | {"ids": corrupted, "target_positions": positions, "targets": np.where(used, originals, IGNORE)}

    @cached_property
    def _ordinary(self) -> np.ndarray:
        return np.flatnonzero(~self.vocabulary.is_special)

    def _spans(
        self, ids: np.ndarray, keys: np.ndarray, budgets: np.ndarray, numbers: np.ndarray, seed: int
    ) -> np.ndarray:
        """Spans of n words, n drawn in proportion to 1/n; shortened to fit the budget; skipped on overlap."""
        starts_word, ends_word = self.vocabulary.word_edges
        special = self.vocabulary.is_special[ids]
        begins = starts_word[ids] | special if self.objective.whole_words else np.ones_like(special)
        begins[:, 1:] |= (ends_word[ids] | special)[:, :-1]
        odds = np.cumsum(1 / np.arange(1, self.objective.max_ngram + 1))
        lengths = 1 + odds.searchsorted(odds[-1] * uniform(seed, "span", numbers[:, None], np.arange(ids.shape[1])))
        chosen = np.zeros_like(special)
        for row, budget in enumerate(budgets.tolist()):
            firsts = np.flatnonzero(begins[row])
            edges, taken, words = [*firsts.tolist(), ids.shape[1]], special[row, firsts].tolist(), lengths[row].tolist()
            for word in np.argsort(keys[row, firsts], kind="stable").tolist():
                end = min(word + words[word], len(taken))
                while end > word and edges[end] - edges[word] > budget:
                    end -= 1
                if end > word and not any(taken[word:end]):
                    taken[word:end] = [True] * (end - word)
                    chosen[row, edges[word] : edges[end]] = True
                    budget -= edges[end] - edges[word]
                    if not budget:
                        break
        return np.asarray(chosen)


def next_tokens(rows: Rows, vocabulary: Vocabulary) -> Rows:
    """Causal LM: every position predicts the token after it."""
    following = np.roll(rows["ids"], -1, 1)
    used = ~vocabulary.is_special[following] & (rows["documents"] == np.roll(rows["documents"], -1, 1))
    positions = np.broadcast_to(np.arange(following.shape[1]), following.shape)
    return rows | {"target_positions": positions, "targets": np.where(used, following, IGNORE)}
