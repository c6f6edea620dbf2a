"""Estimates a run's memory and time from its settings alone: for GPUs that are not here, or before a slow dry run."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

from maskwright import units
from maskwright.config.catalogue import as_typed
from maskwright.config.request import Request, resolved, resumed
from maskwright.config.schema import ResolvedSettings
from maskwright.data.corpus import store
from maskwright.health.settings import too_many_epochs
from maskwright.model.sampled_softmax import num_candidates
from maskwright.objectives import registry
from maskwright.planning import corpora, finetune, pretrain
from maskwright.planning.hardware import Hardware
from maskwright.planning.request import RunRequest
from maskwright.runtime.context import RunContext
from maskwright.storage.checkpoint_format import Checkpoint
from maskwright.telemetry.events import Finding
from maskwright.training import fast_paths, memory
from maskwright.training.objective import Objective
from maskwright.training.schedule import budget_in_tokens

# Shares of a large matrix product's speed. The GPU's gives the 26% of its peak at which an H100 ran `modern base`.
_GPU_UTILISATION = 0.37
_WIDTH_THAT_FILLS_A_GPU = 768
_CPU_UTILISATION = 0.7
# A guess at what exchanging gradients leaves.
_SCALING = 0.9
# The least that a pass takes on a GPU. An H100 took 22 ms for four layers, and 3 ms as a graph.
_PLAIN_SECONDS_PER_LAYER = 0.004
_PLAIN_SECONDS = 0.006
_GRAPH_SECONDS = 0.003
# Whole graphed runs of `mini` went no faster than this on an H200, compiled or not.
_GRAPH_TOKENS_PER_SECOND = 2.7e6
_GPUS_PER_NODE = 8
_DAY = 24 * 3600
# Guesses at what nobody means to wait for.
_TOO_LONG_ON_A_CPU = 2 * _DAY
_TOO_LONG = 60 * _DAY


@dataclass(frozen=True)
class Forecast:
    settings: ResolvedSettings
    hardware: Hardware
    # Counted, or else estimated from the files' sizes.
    corpus_tokens: int
    is_counted: bool
    micro_batch: int
    # On each device.
    memory: float
    tokens_per_second: float
    # Those still to be trained on, without padding.
    tokens: float
    tokens_per_step: float

    @property
    def seconds(self) -> float:
        return self.tokens / self.tokens_per_second

    def too_long(self) -> Finding | None:
        device = self.hardware.device
        if self.settings.time or self.seconds < (_TOO_LONG_ON_A_CPU if device.kind == "cpu" else _TOO_LONG):
            return None
        message = f"By an estimate, this run would take {units.duration(self.seconds)} on {device.name}."
        fix = "Lower --size or the budget, or give --time. For other hardware, try --dry-run --plan-for 8xh100."
        return Finding("too-long", "warning", message, fix)

    def findings(self) -> list[Finding]:
        guesses_words = not (self.settings.task or self.settings.embeds)
        repeats = too_many_epochs(self.tokens / self.corpus_tokens, self.corpus_tokens) if guesses_words else ()
        return [*filter(None, [self.too_long()]), *repeats]

    def as_plan(self) -> dict[str, Any]:
        """Return a dry run's `plan`. `basis` says how each figure is known."""
        settings = self.settings
        device, processes, _ = self.hardware
        speed = "from a matrix product on this device"
        if device.kind != "cpu":
            speed = "from the device's peak, and one H100's measured share of its own"
            speed += "; several GPUs have never been measured" * (processes > 1)
        return {
            "hardware": f"{processes} × {device.name}, {device.precision}",
            "size": settings.size,
            "parameters": settings.model.parameters,
            "corpus_tokens": self.corpus_tokens,
            "batch_size": settings.batch_size,
            "seq_len": settings.seq_len,
            "micro_batch": self.micro_batch,
            "lr": settings.lr,
            "total_steps": math.ceil(self.tokens / self.tokens_per_step),
            "passes": self.tokens / self.corpus_tokens,
            "memory": round(self.memory),
            "tokens_per_second": self.tokens_per_second,
            "seconds_left": self.seconds,
            "basis": {
                "corpus_tokens": "measured"
                if self.is_counted
                else "estimated from the files' sizes; prepare counts them",
                "memory": "estimated from the model's shape",
                "tokens_per_second": f"estimated {speed}",
                "seconds_left": "the budget" if settings.time else "estimated from that speed",
            },
        }


def forecast(request: RunRequest, checkpoint: Checkpoint | None, hardware: Hardware, context: RunContext) -> Forecast:
    """Choose the settings as a run on this hardware would, without tokenizing a corpus or running a model."""
    stored = resumed(checkpoint.metadata.settings, request.given, str(request.destination)) if checkpoint else None
    kind: type[Objective]
    if request.command == "finetune":
        objective = finetune.outline(request, checkpoint, stored, context)
        assert objective.sizes
        settings, kind, row_tokens = objective.settings, type(objective), objective.sizes.tokens_per_row
        corpus_tokens, is_counted = round(row_tokens * objective.rows_per_epoch(settings.seq_len)), True
    else:
        settings = stored or pretrain.outline(request, hardware, context)
        kind, row_tokens = registry.for_pretraining(settings), settings.seq_len
        has_own = stored and store.is_corpus(own := request.out / "corpus")
        corpus_tokens, _, is_counted = corpora.estimated_size(
            resolved(settings, {"text": [str(own)]}) if has_own else settings
        )

    micro_batch, needed = _fit(kind, settings, hardware)
    tokens_per_step = settings.batch_size * row_tokens
    per_second = tokens_per_step / _seconds_per_step(kind, settings, hardware, row_tokens, micro_batch)
    unit, amount = settings.budget
    whole = amount * tokens_per_step if unit == "steps" else budget_in_tokens(settings, corpus_tokens, per_second)
    share_left = max(0, 1 - getattr(checkpoint.state.spent, unit) / amount) if checkpoint else 1
    return Forecast(
        settings,
        hardware,
        corpus_tokens,
        is_counted,
        micro_batch,
        needed,
        per_second,
        share_left * whole,
        tokens_per_step,
    )


def _fit(kind: type[Objective], settings: ResolvedSettings, hardware: Hardware) -> tuple[int, float]:
    """Return the micro-batch and its memory; or refuse a model that cannot fit."""
    device, processes, _ = hardware
    may_shard = not (kind.obstacle("shard", settings) or settings.shard is False)
    shards = processes if may_shard else 1
    memory.require_fit(kind, settings, device, shards)
    for recompute, parts in ((False, 1), (True, 1), (False, shards), (True, shards)):
        needs = memory.estimate(kind, settings, device, recompute, parts)
        if needs.rows_within(device.memory) >= 1:
            break
    own_rows = math.ceil(settings.batch_size / processes)
    rows = min(own_rows, settings.micro_batch or max(1, needs.rows_within(device.memory)))
    return rows, sum(needs.fixed.values()) + rows * sum(needs.per_row.values())


def _seconds_per_step(
    kind: type[Objective], settings: ResolvedSettings, hardware: Hardware, row_tokens: float, micro_batch: int
) -> float:
    device, processes, flops = hardware
    targets = round(settings.batch_size * settings.seq_len * settings.objective.mask_rate)
    scored = min(num_candidates(settings, targets) or math.inf, settings.model.vocab_size)
    own_rows = math.ceil(settings.batch_size / processes)
    work = own_rows * row_tokens * kind.operations_per_token(settings, round(row_tokens), int(scored))
    flops *= _SCALING if processes > 1 else 1
    if device.kind == "cpu":
        return work / (_CPU_UTILISATION * flops)
    busy = work / (_GPU_UTILISATION * min(1, settings.model.width / _WIDTH_THAT_FILLS_A_GPU) * flops)
    if settings.fast.cuda_graph is not False and not fast_paths.obstacle_to_graph(kind, settings, device, processes):
        return max(busy, _GRAPH_SECONDS, own_rows * row_tokens / _GRAPH_TOKENS_PER_SECOND)
    launching = _PLAIN_SECONDS + _PLAIN_SECONDS_PER_LAYER * settings.model.depth
    return max(busy, launching * math.ceil(own_rows / micro_batch))


def command(request: RunRequest, planned: Forecast) -> str:
    """Return the command to run there. It states what was chosen, so that the run is the one that was planned."""
    settings = planned.settings
    given: Request = {key: value for key, value in request.given.items() if key not in ("device", "processes")}
    if request.command == "finetune":
        words = [given.pop("from"), "--train", *given.pop("text")]
    else:
        words = given.pop("text", [])
        unit, amount = settings.budget
        chosen = {"size": settings.size, "batch_size": settings.batch_size, unit: settings.time or amount}
        given |= {key: value for key, value in chosen.items() if value}
    start = "maskwright"
    if (processes := planned.hardware.processes) > _GPUS_PER_NODE:
        nodes = math.ceil(processes / _GPUS_PER_NODE)
        start = (
            f"srun --nodes={nodes} --ntasks={processes} --gpus-per-node={_GPUS_PER_NODE} --cpus-per-task=8 maskwright"
        )
    else:
        given["processes"] = processes
    named = shlex.join([request.command, *words, "--out", str(request.destination)])
    return " ".join([start, named, *(as_typed(key, value) for key, value in given.items())])
