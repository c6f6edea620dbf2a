"""Turns texts into rows, and rows into vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from maskwright.config.embedding import Embedding
from maskwright.config.schema import Settings
from maskwright.data.sampling.packing import Rows
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.model.model import Model
from maskwright.model.pooling import pool
from maskwright.runtime.context import RunContext, Tensors
from maskwright.training.objective import as_tensors

# Short texts are packed into rows of this length: long enough to leave little padding, and still cheap to attend over.
_LEAST_ROW = 64
_TOKENS_PER_PASS = 4096
# The tokenizer would work through all of a huge text before it truncates it.
_MOST_CHARACTERS_PER_TOKEN = 200


class Text(NamedTuple):
    # With the special tokens and any prompt.
    ids: np.ndarray
    # How many of the first tokens are left out of the vector.
    unpooled: int = 0

    @classmethod
    def of(cls, row: Rows) -> "Text":
        return cls(row["ids"], int(row["unpooled"][0]))


class TextTokenizer:
    """Encodes texts as sentence-transformers does: after their prompt, and truncated."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        self._embedding = settings.embedding
        self._most_characters = _MOST_CHARACTERS_PER_TOKEN * settings.seq_len
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer.to_str())
        self._tokenizer.enable_truncation(settings.seq_len)
        self._closing_tokens = len(vocabulary.frame[1])
        self.truncated = 0

    def __call__(self, texts: Sequence[str], prompt_name: str | None) -> list[Text]:
        prompt = self._embedding.prompt(prompt_name)
        prompted = [prompt + text[: self._most_characters] for text in texts]
        if self._embedding.lowercase:
            prompted = [text.lower() for text in prompted]
        skips_prompt = prompt and not self._embedding.pool_prompt
        unpooled = len(self._tokenizer.encode(prompt).ids) - self._closing_tokens if skips_prompt else 0
        encodings = self._tokenizer.encode_batch_fast(prompted)
        self.truncated += sum(bool(encoding.overflowing) for encoding in encodings)
        return [Text(np.array(encoding.ids, np.int64), unpooled) for encoding in encodings]


def pack(texts: Sequence[Text], numbers: Sequence[int], pad_id: int, settings: Settings) -> Rows:
    """Pack texts into rows, longest first. `texts` [rows, slots] then holds their numbers, and -1 in empty slots."""
    longest = max(len(text.ids) for text in texts)
    one_a_row = settings.model.traits.is_stock  # its attention cannot keep texts apart
    length = longest if one_a_row else 8 * -(-max(longest, _LEAST_ROW) // 8)
    used = np.zeros(len(texts), np.int64)
    members: list[list[int]] = [[] for _ in texts]
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index].ids)):
        size = len(texts[index].ids)
        row = int(np.argmax(used + size <= length))
        used[row] += length if one_a_row else size
        members[row].append(index)
    members = [row for row in members if row]

    rows = {name: np.zeros((len(members), length), np.int64) for name in ("documents", "positions", "owners")}
    rows["ids"] = np.full((len(members), length), pad_id)
    rows["languages"] = np.full_like(rows["ids"], settings.model.language_id(settings.language))
    rows["texts"] = np.full((len(members), max(map(len, members))), -1)
    for row, indices in enumerate(members):
        start = 0
        for slot, index in enumerate(indices):
            ids, unpooled = texts[index]
            end = start + len(ids)
            rows["ids"][row, start:end] = ids
            rows["documents"][row, start:end] = slot + 1
            rows["positions"][row, start:end] = np.arange(len(ids))
            rows["owners"][row, start + unpooled : end] = slot + 1
            rows["texts"][row, slot] = numbers[index]
            start = end
    return rows


def pooled(model: Model, rows: Tensors, embedding: Embedding) -> Tensor:
    """Return the vector in each slot of packed rows, [rows, slots, width], not yet normalised."""
    return pool(model(rows), rows["owners"], rows["texts"].shape[1], embedding.pooling)


@torch.no_grad()
def embed(model: Model, texts: Sequence[Text], pad_id: int, settings: Settings, context: RunContext) -> np.ndarray:
    """Return each text's vector. The ranks share the work, and all get the whole result."""
    world = context.replicas
    device = context.device
    by_length = sorted(range(len(texts)), key=lambda index: -len(texts[index].ids))[world.rank :: world.size]
    own = torch.zeros(len(texts), settings.model.width)
    while by_length:
        count = max(1, _TOKENS_PER_PASS // len(texts[by_length[0]].ids))
        numbers = by_length[:count]
        del by_length[:count]
        rows = as_tensors(pack([texts[index] for index in numbers], numbers, pad_id, settings))
        with device.autocast():
            vectors = pooled(model, device.to_device(rows), settings.embedding).cpu()
        is_text = rows["texts"] >= 0
        own[rows["texts"][is_text]] = vectors[is_text]
        context.advance()
    whole = torch.from_numpy(np.sum(world.all_gather_object(own.numpy()), axis=0))
    # As in sentence-transformers, a vector that is cut short is not scaled again.
    return (F.normalize(whole) if settings.embedding.normalize else whole)[:, : settings.embedding.truncate_dim].numpy()
