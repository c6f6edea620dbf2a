"""What training will need in memory, estimated before anything is allocated."""

from dataclasses import dataclass

from maskwright import recipes, units
from maskwright.config.request import SIZE_KEYS, changed
from maskwright.config.schema import Settings
from maskwright.errors import InputError
from maskwright.model.attention import use_math_attention
from maskwright.runtime.device import Device

# torch, the tokenizer, kernels' workspaces and fragmentation.
_OVERHEAD = 600e6


@dataclass(frozen=True)
class Needs:
    fixed: dict[str, float]
    per_row: dict[str, float]

    def rows_within(self, memory: float) -> int:
        return int((0.9 * memory - sum(self.fixed.values())) // sum(self.per_row.values()))

    @property
    def least(self) -> float:
        return sum(self.fixed.values()) + sum(self.per_row.values())

    @property
    def largest_item(self) -> tuple[str, float]:
        return max((self.fixed | self.per_row).items(), key=lambda item: item[1])


def estimate(settings: Settings, device: Device, recompute: bool) -> Needs:
    shape, length = settings.model, settings.longest_row
    weights = 4.0 * shape.parameters
    number = 4 if device.precision == "fp32" else 3  # mixed precision keeps some activations in fp32
    block = length * (14 * shape.width + (4 if shape.modern else 2) * shape.inner_width) * number
    # Without the CPU's fused kernel, which dropout also rules out, the attention weights are stored.
    if shape.attention_dropout and device.kind == "cpu":
        block += length**2 * 4 * shape.heads * number
    else:
        block += length**2 * (2 * shape.heads if use_math_attention(device.kind, device.dtype, length) else 4)
    depth = shape.layers * shape.inner_layers
    everywhere = not settings.fast.sparse_output or "clm" in settings.objective.names
    predictions = 0 if settings.task else length * (1 if everywhere else settings.objective.mask_rate)
    return Needs(
        {"weights": weights, "gradients": weights, "optimizer state": 2 * weights, "libraries": _OVERHEAD},
        {
            "activations of one row": block + depth * length * shape.width * 4 if recompute else depth * block,
            "output scores of one row": predictions * (shape.vocab_size or 0) * 14,
        },
    )


def require_fit(settings: Settings, device: Device) -> None:
    recompute = settings.activation_checkpointing is not False
    needs = estimate(settings, device, recompute)
    if needs.least <= device.memory:
        return
    recipe = recipes.load(settings.recipe) if settings.recipe else recipes.for_family(settings.model.family)
    presets = {size: dict.fromkeys(["model.ffn_width"]) | values for size, values in recipe.sizes.items()}
    shapes = {size: {key: preset[key] for key in SIZE_KEYS} for size, preset in presets.items()}
    fitting = [
        size for size in shapes if estimate(changed(settings, shapes[size]), device, recompute).least <= device.memory
    ]
    item, size = needs.largest_item
    raise InputError(
        "wont-fit",
        f"This model needs about {units.size(needs.least)} to train, and {device.name} has {units.size(device.memory)} "
        f"available. The largest item is the {item}, at {units.size(size)}.",
        f"The largest size that fits is --size {fitting[-1]}."
        if fitting
        else "No size fits: free memory, or lower --seq-len.",
    )
