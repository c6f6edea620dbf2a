"""The one place that compiles a model, recomputes its activations, or wraps or shards it for several ranks."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from maskwright.model.attention import MaskMod, block_mask
from maskwright.model.encoder import Block, Encoder
from maskwright.model.model import Model
from maskwright.runtime.context import Tensors
from maskwright.runtime.process_group import ProcessGroup
from maskwright.training.objective import Objective

Function = Callable[..., Any]


@dataclass(frozen=True)
class Execution:
    """How a step is computed. None of it changes the result, beyond rounding and the draws of dropout."""

    # The most tokens in one forward pass.
    micro_tokens: int
    # Activation checkpointing, block by block.
    recompute: bool = False
    compile: bool = False
    # Needs `compile`: uncompiled, FlexAttention skips nothing.
    flex_attention: bool = False
    # Replay each update as a CUDA graph.
    graphed: bool = False
    # Add each gradient to its weight's as it arises, which saves a copy of them all, and which ranks need.
    in_place: bool = False
    # Average gradients over the ranks. Off for the first trial steps, which each rank takes alone.
    data_parallel: bool = False
    # FSDP2: the kind of device over whose ranks the weights and their gradients are divided. It cannot be undone.
    sharded_on: str | None = None
    # On a CPU: threads that share each micro-batch's rows.
    workers: int = 1
    # On a CPU: each pass adds only the rows that it used to the word embeddings' gradient, and fills no table of zeros.
    sparse_embeddings: bool = False

    def micro_batch(self, seq_len: int) -> int:
        return max(1, self.micro_tokens // seq_len)

    def recomputing(self) -> "Execution":
        """Return the one that needs least memory. Only torch's own generator gives a second pass the same dropout."""
        return replace(self, recompute=True, in_place=True, workers=1)


class ModelWithLoss(nn.Module):
    """The model and its objective's losses as one module, so that a wrapper sees every use of a parameter."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, rows: Tensors, candidates: Tensors) -> Tensor:
        return self.objective.losses(self.model, rows, candidates)


def parallelize(module: nn.Module, execution: Execution, world: ProcessGroup) -> nn.Module:
    """Set a module that holds a `Model` up for this execution, and return the module to call.

    It may be called again with its own result, to change the execution. Parameters keep their names, but sharding
    replaces them, so an optimizer is made after that.
    """
    block_forward: Function | None = None
    lm_losses: Function | None = None
    attention_mask: Function | None = None
    if execution.compile:
        # Blocks are compiled one by one, so equal ones share the work. Each kind is compiled for each shape of batch.
        torch._dynamo.config.recompile_limit = 64
        # Keep the graphs as they were verified, also under DDP.
        torch._dynamo.config.optimize_ddp = False
        block_forward = _compiled_for_training(Block.forward)
        lm_losses = _compiled_for_training(Model.lm_losses)
        if execution.flex_attention:
            attention_mask = partial(_flex_mask, torch.compile(block_mask, dynamic=False))
    if execution.recompute:
        block_forward = partial(_recomputed, block_forward or Block.forward)

    may_skip = False
    for part in module.modules():
        if isinstance(part, Block):
            _override(part, "forward", block_forward)
        elif isinstance(part, Encoder):
            _override(part, "attention_mask", attention_mask)
            part.words.sparse = execution.sparse_embeddings
        elif isinstance(part, Model):
            _override(part, "lm_losses", lm_losses)
            part.set_recomputation(execution.recompute)
            may_skip = part.may_skip_weights

    if execution.sharded_on:
        return _sharded(module, execution.sharded_on, world)
    if not execution.data_parallel or world.size == 1 or isinstance(module, DistributedDataParallel):
        return module
    world.barrier()
    with world.collective():
        # Looking for parameters without a gradient costs a collective each step.
        options: dict[str, Any] = {"gradient_as_bucket_view": True, "find_unused_parameters": may_skip}
        # No buffer changes, and a rank that redoes a step would send them once more than the others.
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in torch 2.13
        options["forward_sync_buffers" if is_renamed else "broadcast_buffers"] = False
        return DistributedDataParallel(module, **options)


def _sharded(module: nn.Module, device: str, world: ProcessGroup) -> nn.Module:
    """Move a model from the host to the devices, block by block, leaving each rank its rows of rank 0's weights."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    if not isinstance(module, FSDPModule):
        world.barrier()
        for weight in module.parameters():
            world.broadcast_tensor(weight.detach())
        mesh = init_device_mesh(device, (world.size,))
        for part in [*(part for part in module.modules() if isinstance(part, Block)), module]:
            fully_shard(part, mesh=mesh)
    return module


def _override(module: nn.Module, method: str, function: Function | None) -> None:
    """Replace a method on this one module, or with None restore its class's. Unlike a wrapper, this keeps its keys."""
    vars(module).pop(method, None)
    if function:
        setattr(module, method, MethodType(function, module))


def _compiled_for_training(function: Function) -> Function:
    """Compile a function, but run it plainly without gradients: evaluations are too short to repay compiling."""
    compiled = torch.compile(function, dynamic=False)
    return lambda *arguments: compiled(*arguments) if torch.is_grad_enabled() else function(*arguments)


def _recomputed(forward: Function, block: Block, *arguments: Any) -> Any:
    if not block.training:
        return forward(block, *arguments)
    states, *others = arguments
    if states.device.type == "xla":
        # Its own version keeps the compiler from merging the two passes again.
        from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

        return xla_checkpoint(lambda states: forward(block, states, *others), states, use_reentrant=True)
    return checkpoint(forward, block, *arguments, use_reentrant=False)


def _flex_mask(build: Function, encoder: Encoder, visible: MaskMod, ids: Tensor, positions: Tensor | None) -> Any:
    if positions is None and torch.is_grad_enabled():
        return build(visible, ids)
    return Encoder.attention_mask(encoder, visible, ids, positions)
