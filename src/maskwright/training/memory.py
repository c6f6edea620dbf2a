"""Estimates the memory that training will need, before anything is allocated.

The counts of stored activations are rough. A trial step finds the real limit, and a step that runs out is redone.
"""

from dataclasses import dataclass

from maskwright import recipes, units
from maskwright.config.request import SIZE_KEYS, resolved
from maskwright.config.schema import ResolvedSettings
from maskwright.errors import InputError
from maskwright.model.attention import use_math_attention
from maskwright.runtime.context import RunContext
from maskwright.runtime.device import Device
from maskwright.training.objective import Objective

# torch, the tokenizer, kernels' workspaces and fragmentation. A guess.
_OVERHEAD = 600e6
# Scores, their log-softmax and its gradient in fp32, and the scores in 16 bits.
_BYTES_PER_LOGIT = 14


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes, by what they hold."""

    fixed: dict[str, float]
    per_row: dict[str, float]

    def rows_within(self, memory: float) -> int:
        return int((0.9 * memory - sum(self.fixed.values())) // sum(self.per_row.values()))

    @property
    def least(self) -> float:
        return sum(self.fixed.values()) + sum(self.per_row.values())


def estimate(
    objective: type[Objective], settings: ResolvedSettings, device: Device, recompute: bool, shards: int = 1
) -> MemoryEstimate:
    config = settings.model
    length = settings.longest_row
    cost = objective.cost(settings, length)
    depth = config.depth + cost.extra_blocks
    block = _block_activations(settings, device)
    block_input = 4 * length * config.width
    weights = 4.0 * config.parameters
    return MemoryEstimate(
        fixed={
            "weights": weights / shards,
            # In their place, a sharded run has a whole copy of the weights while it validates.
            "gradients": weights,
            "optimizer state": 2 * weights / shards,
            "libraries": _OVERHEAD,
        },
        per_row={
            "activations of one row": block + depth * block_input if recompute else depth * block,
            "outputs of one row": length * (cost.scored_share * config.vocab_size * _BYTES_PER_LOGIT + cost.head_bytes),
        },
    )


def _block_activations(settings: ResolvedSettings, device: Device) -> int:
    """Return the bytes that one block keeps for the backward pass of one row."""
    config = settings.model
    length = settings.longest_row
    bytes_per_value = 4 if device.precision == "fp32" else 3  # mixed precision keeps some activations in fp32
    inner_values = (4 if config.traits.gated_ffn else 2) * config.inner_width
    # MPS and XLA have no fused kernel to train with, and the CPU's has no dropout.
    if device.kind in ("mps", "xla") or (config.attention_dropout and device.kind == "cpu"):
        bytes_per_pair = 4 * config.heads * bytes_per_value
    elif use_math_attention(device.kind, device.dtype, length):
        bytes_per_pair = device.dtype.itemsize * config.heads
    else:
        bytes_per_pair = 4  # only the mask
    return length * (14 * config.width + inner_values) * bytes_per_value + length**2 * bytes_per_pair


def should_shard(objective: Objective, context: RunContext) -> bool:
    """Say whether to divide the model over the ranks: if that is asked for, or if a replica would not fit on one."""
    device = context.device
    settings = objective.settings
    obstacle = "XLA keeps a replica on each chip" if device.kind == "xla" else objective.obstacle("shard", settings)
    if obstacle and settings.shard:
        raise InputError("bad-setting", f"shard cannot apply: {obstacle}.", "Drop it.")
    if obstacle or context.world.size == 1 or settings.shard is False:
        return False
    replica = estimate(type(objective), settings, device, recompute=settings.activation_checkpointing is not False)
    return settings.shard or any(context.world.all_gather_object(replica.rows_within(device.memory) < 1))


def require_fit(objective: type[Objective], settings: ResolvedSettings, device: Device, shards: int) -> None:
    """Refuse a model that cannot train on even one row at a time, and name the largest size that can."""
    recompute = settings.activation_checkpointing is not False
    needs = estimate(objective, settings, device, recompute, shards)
    if needs.least <= device.memory:
        return
    fix = "No size fits: free memory, or lower --seq-len."
    for size, preset in recipes.load(settings.recipe or settings.model.traits.recipe).sizes.items():
        smaller = resolved(settings, {key: preset.get(key) for key in SIZE_KEYS})
        if estimate(objective, smaller, device, recompute, shards).least <= device.memory:
            fix = f"The largest size that fits is --size {size}."
    items = needs.fixed | needs.per_row
    largest = max(items, key=lambda item: items[item])
    message = (
        f"This model needs about {units.size(needs.least)} to train, and {device.name} has {units.size(device.memory)} "
        f"available. The largest item is the {largest}, at {units.size(items[largest])}."
    )
    raise InputError("wont-fit", message, fix)
