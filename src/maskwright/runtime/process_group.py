"""The ranks of one job. Apart from gradients, everything between them goes through this module."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from maskwright import units
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.runtime.launchers import Launch

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
# NCCL's results for a fault on this rank. A peer that is gone gives ncclRemoteError.
_NCCL_FAULT = re.compile(r"nccl(SystemError|InvalidUsage|InvalidArgument|UnhandledCudaError|InternalError)")


class ConnectionLost(Exception):
    """A collective failed, so another rank is gone."""


@dataclass
class ProcessGroup:
    launch: Launch = field(default_factory=Launch)
    # A gloo group, so that control messages never queue behind work on an accelerator.
    group: Any = None
    waiting: bool = False
    # Whether the others will come to an exchange next, and so can be told of an error.
    in_lockstep: bool = True
    # Whether every rank sees the files that the others write in the output folder.
    shares_folder: bool = True

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def size(self) -> int:
        return self.launch.size

    @property
    def local_rank(self) -> int:
        return self.launch.local_rank

    @property
    def local_size(self) -> int:
        return self.launch.local_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, rows: int) -> slice:
        """Return this rank's part of so many rows."""
        return slice(math.ceil(rows * self.rank / self.size), math.ceil(rows * (self.rank + 1) / self.size))

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value. If a rank sent an error instead, it is raised everywhere."""
        if self.size == 1:
            return [value]
        import torch.distributed

        values = [value] * self.size
        with self.collective():
            torch.distributed.all_gather_object(values, value, self.group)
        for rank, error in enumerate(values):
            if isinstance(error, MaskwrightError):
                self.in_lockstep = False
                place = f"On rank {rank}: " if rank else ""
                shared = type(error)(error.code, place + error.message, error.fix)
                shared.told_elsewhere = not self.is_main
                raise shared
        return values

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's value, which may be large."""
        if self.size == 1:
            return value
        import torch.distributed

        self.barrier()  # where a rank that has failed says so
        values = [value]
        with self.collective():
            torch.distributed.broadcast_object_list(values, 0, self.group)
        return values[0]

    def broadcast_tensor(self, tensor: "Tensor") -> None:
        """Overwrite a tensor in the host's memory with rank 0's."""
        if self.size > 1:
            import torch.distributed

            with self.collective():
                torch.distributed.broadcast(tensor, 0, self.group)

    def barrier(self) -> None:
        self.all_gather_object(None)

    def require_same_data(self, fingerprint: str) -> None:
        everyone = self.all_gather_object(fingerprint)
        if odd := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            message = f"The data of {units.ranks(odd)} differs from rank 0's."
            raise InputError("rank-mismatch", message, "Give every rank the same files.")

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Mark a wait for the other ranks. gloo raises plain `RuntimeError`s, so a lost one is told by its message."""
        self.waiting = True
        try:
            yield
        except RuntimeError as error:
            if self.size > 1 and any(word in str(error).lower() for word in ("gloo", "nccl", "xccl", "connection")):
                self.in_lockstep = False
                if _NCCL_FAULT.search(str(error)) and "remote p" not in str(error).lower():
                    raise _nccl_failure(error, self.rank) from error
                raise ConnectionLost(first_line(error)) from error
            raise
        finally:
            self.waiting = False

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise any rank's error on all of them, to be printed once."""
        try:
            yield
            self.barrier()
        except MaskwrightError as error:
            if self.size > 1 and self.in_lockstep:
                self.all_gather_object(error)
            raise


def _nccl_failure(error: RuntimeError, rank: int) -> MaskwrightError:
    """Return the error for a fault in NCCL's setup, whose cause follows the first line of torch's message."""
    first, *cause = str(error).strip().splitlines()
    quoted = " ".join(line.strip() for line in cause or [first])[:600].rstrip(".")
    fix = (
        "Repeat the command with NCCL_DEBUG=INFO for more. In Docker, raise --shm-size; "
        "under SLURM, let each task see all of its node's GPUs (--gpus-per-node, not --gpus-per-task)."
    )
    return MaskwrightError("nccl-failed", f"NCCL failed on rank {rank}: {quoted}.", fix)
