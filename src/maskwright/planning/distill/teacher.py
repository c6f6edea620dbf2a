"""Runs a teacher over rows, once, and turns what is stored of that into its predictions."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskwright.config.schema import Settings
from maskwright.hf.load import Pretrained, task_head
from maskwright.inference.predictor import ACCELERATOR_ROWS, CPU_ROWS
from maskwright.model.model import Model
from maskwright.objectives.distillation import as_example, features_and_logits
from maskwright.runtime.context import RunContext, Tensors
from maskwright.storage import files
from maskwright.tasks import packer
from maskwright.tasks.base import Task
from maskwright.tasks.batches import by_length, packed
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.registry import task_class
from maskwright.tasks.transfer_set import TransferSet, as_tokens
from maskwright.training.objective import as_tensors

# Rows are sorted by length within a chunk, and stored when it is done.
_CHUNK_TOKENS = 50_000


@dataclass(frozen=True)
class Teacher:
    source: Pretrained
    # Its own, under which it reads the run's texts.
    settings: Settings
    # Where the run keeps its transfer sets.
    folder: Path
    context: RunContext
    # Whether its head is that from before the refit with the held-out examples, which the student's is to get too.
    awaits_refit: bool = False

    @cached_property
    def task(self) -> Task:
        return task_class(self.source.task)(self.source.labels, self.source.vocabulary, self.settings)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its weights."""
        digest = hashlib.sha256()
        for _, weight in sorted(self._model().state_dict().items()):
            digest.update(weight.contiguous().numpy().data)
        return digest.hexdigest()

    def encoded(self, items: Iterable[Any]) -> Iterator[Dataset]:
        for chunk in self.task.chunks(items):
            self.context.advance()
            yield self.task.encode(chunk)

    def transfer_set(self, name: str, fingerprint: str, rows: Iterable[list[np.ndarray]]) -> TransferSet:
        """Open the set with this fingerprint, or else write it with these rows. All ranks must call this."""
        world = self.context.world
        found = TransferSet(
            self._own_folder / name, self._width, len(self.task.labels) * self._has_logits, self._by_token
        )
        is_whole = found.open(fingerprint) if self._writes else True
        progress = world.all_gather_object(found.rows_done if is_whole else None) if not world.shares_folder else []
        if self._writes and not (is_whole and len({*progress}) < 2):
            try:
                found.write(fingerprint, rows)
            except OSError as error:
                raise files.write_failure(error, "the texts for the teacher", self.folder.parent) from None
        world.barrier()
        if not self._writes:
            found.open(fingerprint, check=False)
        return found

    @torch.no_grad()
    def label(self, transfer: TransferSet, what: str) -> None:
        """Store its outputs for the rows that have none yet. The ranks share the work."""
        context = self.context
        done = context.world.broadcast_object(transfer.rows_done)
        if done == len(transfer):
            return
        files.require_room(self._own_folder, transfer.bytes_to_come, "the teacher's outputs")
        lengths = transfer.lengths
        context.stage(f"running the teacher on {what}", int(lengths[done:].sum()))
        model = self._model()
        model.choose_attention(context.device.kind, int(lengths.max()))
        model.to(context.device.torch_device)

        most_rows = CPU_ROWS if context.device.kind == "cpu" else ACCELERATOR_ROWS
        edges = np.flatnonzero(np.diff(lengths.cumsum() // _CHUNK_TOKENS)) + 1
        for start, end in pairwise([done, *edges[edges > done].tolist(), len(transfer)]):
            found = context.by_row(
                partial(self._outputs, model, transfer), by_length(range(start, end), lengths, most_rows)
            )
            try:
                if self._writes:
                    transfer.append([found[row] for row in range(start, end)])
            except OSError as error:
                raise files.write_failure(error, "the teacher's outputs", self.folder, transfer.bytes_to_come) from None
        context.world.barrier()
        del model
        context.device.release_cache()

    def _outputs(self, model: Model, transfer: TransferSet, batch: list[int]) -> dict[int, np.ndarray]:
        context = self.context
        tokens = transfer.tokens(batch)
        rows = context.device.to_device(self.inputs(tokens, fixed_shape=context.device.kind == "xla"))
        features, logits = features_and_logits(model, rows, self.settings)
        outputs = np.empty(features.shape[:2], transfer.dtype)
        outputs["features"], outputs["logits"] = features.half().cpu().numpy(), logits.cpu().numpy()
        context.advance(sum(map(len, tokens)) * context.replicas.size)
        targets = (np.flatnonzero(row["is_marked"]) if transfer.by_token else [0] for row in tokens)
        return {number: own[places] for number, own, places in zip(batch, outputs, targets, strict=True)}

    def inputs(self, rows: Sequence[np.ndarray], fixed_shape: bool = False) -> Tensors:
        """Return rows of `TOKEN` records as a padded batch."""
        length = self.settings.seq_len if fixed_shape else max(map(len, rows))
        arrangement = packer.Arrangement([[at] for at in range(len(rows))], length, 1)
        pad = self.source.vocabulary.ids["pad"]
        return as_tensors(packed(list(map(as_example, rows)), arrangement, pad, self.settings))

    def predictions(self, items: list[Any], transfer: TransferSet) -> list[Any]:
        """Return its predictions for the items whose rows the set begins with."""
        found = []
        first = 0
        for data in self.encoded(items):
            stored = transfer.outputs(range(first, first + len(data.rows)))
            found += self.task.decode(data, list(map(self._as_its_head_gives, data.rows, stored)))
            first += len(data.rows)
        return found

    def _as_its_head_gives(self, row: dict[str, np.ndarray], stored: np.ndarray) -> np.ndarray:
        if not self._by_token:
            return stored["logits"] if self._has_logits else stored["features"][0].astype(np.float32)
        logits = np.zeros((len(row["ids"]), len(self.task.labels)), np.float32)
        logits[row["firsts"]] = stored["logits"]
        return logits

    def _model(self) -> Model:
        return self.source.with_heads(task_head(self.source.task))

    @property
    def _by_token(self) -> bool:
        return self.task.head == "token"

    @property
    def _has_logits(self) -> bool:
        return not self.settings.embeds

    @cached_property
    def _width(self) -> int:
        """Of its features, which a stock head may make wider or narrower than the states."""
        with torch.no_grad():
            row = as_tokens({"ids": np.array([self.source.vocabulary.ids["cls"]] * 8)})
            return features_and_logits(self._model(), self.inputs([row]), self.settings)[0].shape[-1]

    @property
    def _writes(self) -> bool:
        return self.context.world.is_main or not self.context.world.shares_folder

    @property
    def _own_folder(self) -> Path:
        """Some of the ranks may see one folder even if not all do, so then each has its own."""
        world = self.context.world
        return self.folder if world.is_main or world.shares_folder else self.folder / f"rank-{world.rank}"
