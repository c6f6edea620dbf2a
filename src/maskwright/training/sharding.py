"""Tensors of which each rank holds some rows, as FSDP2 makes them. Every function also takes a plain tensor."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor
else:

    class DTensor:  # type: ignore[no-redef]
        """Some builds of torch lack `distributed`, and there nothing is sharded."""


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows, in their own storage."""
    return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return all rows. Every rank must call this."""
    return cast(DTensor, tensor.detach()).full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(values: Tensor, like: Tensor) -> Tensor:
    """Return the rows of `values` that this rank holds of `like`."""
    if not isinstance(like, DTensor):
        return values
    mesh = like.device_mesh
    chunks = values.chunk(mesh.size())
    return chunks[mesh.get_local_rank()] if mesh.get_local_rank() < len(chunks) else values[:0]


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the norm of all these tensors together. Every rank must call this."""
    return whole_norm(nn.utils.get_total_norm([local(tensor) for tensor in tensors]), tensors[0])


def whole_norm(own_norm: Tensor, like: Tensor) -> Tensor:
    """Return the norm of a tensor that is sharded as `like` is, from this rank's. Every rank must call this."""
    if not isinstance(like, DTensor):
        return own_norm
    square = own_norm.square()
    torch.distributed.all_reduce(square, group=like.device_mesh.get_group())
    return square.sqrt()
