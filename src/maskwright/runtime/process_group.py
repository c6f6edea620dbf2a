"""The ranks of one job. Apart from gradients, they say everything to each other through `exchange`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from maskwright.errors import MaskwrightError, first_line
from maskwright.runtime.launchers import Launch

T = TypeVar("T")


class ConnectionLost(Exception):
    """A collective failed, so another rank is gone."""


@dataclass
class ProcessGroup:
    launch: Launch = field(default_factory=Launch)
    # A gloo group, so that control messages never queue behind work on an accelerator.
    group: Any = None
    waiting: bool = False
    # Whether the others will come to an exchange next, and so can be told of an error.
    in_step: bool = True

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
        return slice(-(-rows * self.rank // self.size), -(-rows * (self.rank + 1) // self.size))

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value. If a rank sent an error instead, it is raised everywhere."""
        if self.size == 1:
            return [value]
        import torch.distributed

        values: list[Any] = [None] * self.size
        with self.collective():
            torch.distributed.all_gather_object(values, value, self.group)
        for rank, error in enumerate(values):
            if isinstance(error, MaskwrightError):
                self.in_step = False
                place = f"On rank {rank}: " if rank else ""
                shared = type(error)(error.code, place + error.message, error.fix)
                shared.told_elsewhere = not self.is_main
                raise shared
        return values

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather_object(value)[0]

    def barrier(self) -> None:
        self.all_gather_object(None)

    @contextmanager
    def collective(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        except RuntimeError as error:
            if self.size > 1 and any(word in str(error).lower() for word in ("gloo", "nccl", "xccl", "connection")):
                self.in_step = False
                raise ConnectionLost(first_line(error)) from error
            raise
        finally:
            self.waiting = False

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error on any rank ends all of them, and is printed once."""
        try:
            yield
            self.barrier()
        except MaskwrightError as error:
            if self.size > 1 and self.in_step:
                self.all_gather_object(error)
            raise
