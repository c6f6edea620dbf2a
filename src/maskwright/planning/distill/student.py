"""Chooses a student's shape by timing its teacher, and cuts it from the teacher's weights."""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.config.request import Request
from maskwright.data.tokenizer import trimming
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf.load import Pretrained, task_head
from maskwright.inference import tradeoff
from maskwright.model import pruning
from maskwright.model.encoder import Inputs
from maskwright.model.model import Model
from maskwright.runtime.context import RankContext
from maskwright.tasks.registry import task_class

# Each makes about 8 in int8, which gains a factor of 2 or more with VNNI, and of 1.5 with AVX2 alone.
_USUAL_SPEEDUP = 4.0
_SPEEDUP_ON_AVX2 = 5.5
_LEAST_SPEEDUP = 1.1
_ROUND_SECONDS = 0.5
# Timings vary, and the student must still be fast enough.
_MARGIN = 1.05
# Feed-forward widths are multiples of this share of the model's, so that like timings give the same shape.
_FFN_STEP = 1 / 6
# A further layer is kept only if every layer can have this share of the teacher's units.
_LEAST_FFN_SHARE = 1 / 4
# Trimming the vocabulary must take this share off the student's size.
_WORTH_TRIMMING = 0.2
_STOCK_LAYERS = "num_hidden_layers"
_WORDS = "encoder.words.weight"


class Shape(NamedTuple):
    layers: int
    ffn_width: int


class Choice(NamedTuple):
    shape: Shape
    # What the student must reach, and what it is expected to.
    speedup: float
    expected: float
    seconds_per_text: float


def teacher_from(source: Pretrained) -> Pretrained:
    """Return the model with its weights read only once, refusing one that no student can be cut from."""
    name, config = source.name, source.config
    if not source.task:
        message = f"{name} has not been fine-tuned, so it has no answers to teach."
        raise InputError("bad-model", message, "Run `maskwright finetune` on it first, and distil that run.")
    can_teach = source.task == "embed" or task_class(source.task).has_linear_head
    counts_layers = not config.stock_config or _STOCK_LAYERS in json.loads(config.stock_config)
    obstacles = {
        f"The task of {name} is {source.task}, which cannot be distilled.": not can_teach,
        f"{name} has one layer, so there is none to drop.": config.layers == 1,
        f"{name} is a {config.model_type} model, whose layers Maskwright cannot drop.": not counts_layers,
    }
    for message in filter(obstacles.get, obstacles):
        fix = f"Ship it as it is, with `maskwright export {shlex.quote(name)} --out DIR --onnx --int8`."
        raise InputError("bad-model", message, fix)
    weights = source.with_heads(task_head(source.task)).state_dict()
    return replace(source, read_weights=lambda _: dict(weights))


def choose(teacher: Pretrained, items: Sequence[Any], given: Request, context: RankContext) -> Choice:
    """Return the largest shape that is fast enough on these items, as far as its dimensions are not given."""
    config = teacher.config
    layers, widths = _open_choices(config, given)
    context.stage("timing the teacher, and parts of it")
    seconds = _timings(teacher, items, min(widths), context)
    whole = seconds(Shape(config.layers, config.inner_width))
    shapes = [Shape(depth, width) for depth in layers for width in widths]
    most = whole / seconds(min(shapes))
    wanted = given.get("speedup") or _default_speedup(teacher, most)
    if wanted > most and "speedup" in given and "model.layers" not in given:
        message = (
            f"--speedup {wanted:g} cannot be had: the smallest student of {teacher.name}, with one layer, is about "
            f"{most:.1f} times as fast on these texts."
        )
        raise InputError("bad-setting", message, "Ask for less; int8 adds to it. Or distil a smaller teacher.")
    fast = [shape for shape in shapes if whole / seconds(shape) >= _MARGIN * wanted] or [min(shapes)]
    shape = max(fast, key=lambda shape: (shape.ffn_width >= _LEAST_FFN_SHARE * config.inner_width, shape))
    return Choice(shape, wanted, whole / seconds(shape), seconds(shape))


def describe(teacher: Pretrained, choice: Choice, vocabulary: Vocabulary) -> str:
    config = teacher.config
    kept = [f"{choice.shape.layers} of its {config.layers} layers"]
    if choice.shape.ffn_width < config.inner_width:
        kept.append(f"{choice.shape.ffn_width:,} of {config.inner_width:,} feed-forward units in each")
    if vocabulary is not teacher.vocabulary:
        kept.append(f"{vocabulary.size:,} of {teacher.vocabulary.size:,} tokens")
    return (
        f"The student starts from the teacher, with {', '.join(kept)}. "
        f"By timings on this CPU, it should be {choice.expected:.1f} times as fast, before int8."
    )


def _default_speedup(teacher: Pretrained, most: float) -> float:
    # A label for a whole text is the easiest to copy. Only such a student can spare what a weak int8 does not gain.
    must_do_more = torch.backends.cpu.get_cpu_capability() == "AVX2" and task_head(teacher.task) == "sequence"
    usual = _SPEEDUP_ON_AVX2 if must_do_more else _USUAL_SPEEDUP
    return max(_LEAST_SPEEDUP, min(usual, math.floor(10 * most / _MARGIN) / 10))


def _open_choices(config: ModelConfig, given: Request) -> tuple[Sequence[int], Sequence[int]]:
    """Return the numbers of layers and the feed-forward widths that a student may have."""
    least_width = config.inner_width if config.traits.is_stock else 1
    limits = {"model.layers": (1, config.layers), "model.ffn_width": (least_width, config.inner_width)}
    for key, (least, most) in limits.items():
        if not least <= given.get(key, most) <= most:
            message = f"{key} cannot be {given[key]}: this teacher's student has from {least:,} to {most:,}."
            raise InputError("bad-setting", message, "Correct it, or drop it and give --speedup.")
    step = 8 * math.ceil(_FFN_STEP * config.width / 8)
    widths = [width for width in range(config.inner_width, step - 1, -step) if width >= least_width]
    return (
        [given["model.layers"]] if "model.layers" in given else range(1, config.layers + 1),
        [given["model.ffn_width"]] if "model.ffn_width" in given else widths or [config.inner_width],
    )


def _timings(
    teacher: Pretrained, items: Sequence[Any], narrowest: int, context: RankContext
) -> Callable[[Shape], float]:
    """Time the extreme shapes. A text's seconds are linear in the layers and in the width, so the others follow."""
    whole = Shape(teacher.config.layers, teacher.config.inner_width)
    depths, widths = (1, whole.layers), (narrowest, whole.ffn_width)
    extremes = sorted({Shape(depth, width) for depth in depths for width in widths})
    predictors = {shape: tradeoff.on_cpu(cut(teacher, shape)) for shape in extremes}
    texts = tradeoff.timing_sample(predictors[whole], items, _ROUND_SECONDS)
    timed = tradeoff.seconds_for_each_text(predictors, [texts], context.advance)

    def seconds(shape: Shape) -> float:
        by_depth = [
            np.interp(shape.ffn_width, widths, [timed[Shape(depth, each)] for each in widths]) for depth in depths
        ]
        return float(np.interp(shape.layers, depths, by_depth))

    return seconds


def kept_layers(teacher: Pretrained, count: int) -> list[int]:
    """Return the first layers; but the last too if it is what sums a text up, and works in another place."""
    traits = teacher.config.traits
    can_move = count > 1 and not (traits.is_stock or traits.shared_layers or traits.local_attention)
    last = teacher.config.layers if can_move and task_head(teacher.task) != "token" else count
    return [*range(count - 1), last - 1]


def cut(teacher: Pretrained, shape: Shape) -> Pretrained:
    """Return some of the teacher's layers, with the first of their units."""
    config = teacher.config
    ours, theirs = (f"encoder.blocks.{layer}." for layer in (shape.layers - 1, kept_layers(teacher, shape.layers)[-1]))
    changes: dict[str, Any] = {"layers": shape.layers}
    if config.stock_config:
        stock = json.loads(config.stock_config)
        for_each_layer = (
            key for key, value in stock.items() if isinstance(value, list) and len(value) == config.layers
        )
        stock |= {key: stock[key][: shape.layers] for key in for_each_layer} | {_STOCK_LAYERS: shape.layers}
        changes["stock_config"] = json.dumps(stock, sort_keys=True)
    else:
        changes["ffn_width"] = shape.ffn_width
        changes["layer_groups"] = config.layer_groups and max(1, config.layer_groups * shape.layers // config.layers)

    def read_weights(model: Model) -> dict[str, Tensor]:
        whole = teacher.read_weights(model)
        shapes = {name: tuple(map(slice, part.shape)) for name, part in model.state_dict().items()}
        return {name: whole[name.replace(ours, theirs)][part] for name, part in shapes.items()}

    return replace(teacher, config=config.model_copy(update=changes), read_weights=read_weights)


def vocabulary_for(student: Pretrained, counts: np.ndarray, texts: int) -> Vocabulary:
    """Return the tokens to keep, given their counts in so many texts: all, unless far fewer will do."""
    config, vocabulary = student.config, student.vocabulary
    if config.traits.is_stock:  # only its class knows what else depends on the ids
        return vocabulary
    is_kept = trimming.tokens_to_keep(vocabulary, counts, texts)
    saving = (config.vocab_size - is_kept.sum()) * config.table_width / config.parameters
    return trimming.trimmed(vocabulary, is_kept) if saving >= _WORTH_TRIMMING else vocabulary


def ids_in(student: Vocabulary, teacher: Vocabulary) -> np.ndarray:
    """Return the student's id for each of the teacher's tokens, and -1 for those that it lacks."""
    if student.size == teacher.size:
        return np.arange(teacher.size)
    ids = student.tokenizer.get_vocab()
    return np.array([ids.get(piece, -1) for piece in teacher.pieces])


def first_model(teacher: Pretrained, config: ModelConfig, ids: np.ndarray, batches: Sequence[Inputs]) -> Pretrained:
    """Return the student as it starts: with the units that matter most on these batches, and its own tokens."""
    model = teacher.with_heads(task_head(teacher.task))
    weights = model.state_dict()
    if config.inner_width < teacher.config.inner_width:
        weights = pruning.narrowed(model, kept_layers(teacher, config.layers), config.inner_width, batches)
    if config.vocab_size < teacher.config.vocab_size:
        weights[_WORDS] = weights[_WORDS][np.flatnonzero(ids >= 0)]
    student = cut(replace(teacher, read_weights=lambda _: weights), Shape(config.layers, config.inner_width))
    return replace(student, config=config)
