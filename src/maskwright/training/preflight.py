"""Before step 1: finds the micro-batch by a trial step, chooses whether to compile, and measures the speed."""

import math
import time
import timeit
from dataclasses import replace

import torch
from torch import nn

from maskwright.errors import InputError, MaskwrightError
from maskwright.runtime.context import RunContext
from maskwright.training import verify
from maskwright.training.objective import Batch, Objective
from maskwright.training.optimizer import Optimizers
from maskwright.training.parallelize import Execution
from maskwright.training.schedule import budget_in_tokens
from maskwright.training.step import TrainStep, safest

# For two threads, or one worker. Beyond this a CPU gained no speed on small models, only cache misses and memory.
_CPU_MICRO_TOKENS = 2048
# Measured on two cores only. The limits are guesses at where Python's lock, or the copies of the gradient, cost more
# than workers gain.
_WIDEST_FOR_WORKERS = 256
_LEAST_WORKER_TOKENS = 1024
_MOST_WORKERS = 8
# Guesses: compiling takes about a minute, and the loader and the log add to what a trial step takes.
_SECONDS_THAT_REPAY_COMPILING = 600
_STEP_OVERHEAD = 1.15
_TIMED_PARAMETERS = 1 << 20
# On an H100, `mini` runs at 1% of the peak and gains sevenfold from a graph; `base`, at 26%, gains nothing.
_IDLE_UTILISATION = 0.05


def tune_execution(train_step: TrainStep) -> float:
    """Choose the micro-batch, activation checkpointing and compiling. Returns the seconds that a token will take."""
    settings = train_step.settings
    context = train_step.context
    world = context.world
    train_step.set_execution(safest(world.all_gather_object(_estimated_execution(train_step)), world.rank))

    context.stage("trying a step")
    try:
        batch, _ = _largest_micro_batch(train_step)
        seconds = _time_trial(train_step, replace(batch, candidates={}))  # the full softmax needs the most memory
    except MaskwrightError as error:
        if error.code == "out-of-memory":
            raise InputError("wont-fit", error.message, error.fix) from None
        raise
    train_step.set_execution(safest(world.all_gather_object(train_step.execution), world.rank))
    if train_step.execution.recompute and settings.activation_checkpointing is None:
        context.log.note("Activation checkpointing is on: one row would not fit without it.")

    batch, rows = _largest_micro_batch(train_step)
    tokens = rows * settings.longest_row
    # The first trial also paid for loading kernels.
    if world.broadcast_object(seconds < 1 or context.device.kind != "cpu"):
        seconds = _time_trial(train_step, batch)
    if world.broadcast_object(_should_compile(train_step, seconds / tokens)):
        verify.compile_if_correct(train_step, batch)
        context.device.forget_peak_memory()
        seconds = _time_trial(train_step, batch)
    _suggest_graph(train_step.objective, context, tokens / seconds)
    if context.replicas.size > 1 and not train_step.execution.sharded_on:
        # DDP rearranges its buckets after its first pass. Taking that pass here keeps its sums the same after a resume.
        train_step.set_execution(replace(train_step.execution, data_parallel=True))
        train_step.trial(batch)
    # Validation divides its batches over the ranks, which must cut them alike.
    train_step.set_execution(safest(world.all_gather_object(train_step.execution), world.rank))
    if sizes := train_step.objective.sizes:  # the trial's examples may be far shorter than most
        seconds *= sizes.tokens_per_row * len(batch.rows["ids"]) / batch.rows["ids"].numel()
    per_token = _STEP_OVERHEAD * seconds / tokens / context.replicas.size
    return world.broadcast_object(per_token + _update_seconds(train_step) / (settings.batch_size * settings.seq_len))


def _update_seconds(train_step: TrainStep) -> float:
    """Estimate the optimizer's time on a CPU, where a large vocabulary can make it most of a small batch's step."""
    if train_step.context.device.kind != "cpu":
        return 0.0
    stand_in = nn.Module()
    stand_in.weight = nn.Parameter(torch.zeros(1, _TIMED_PARAMETERS))
    stand_in.weight.grad = torch.ones(1, _TIMED_PARAMETERS)
    optimizers = Optimizers(stand_in, train_step.settings.optimizer)
    seconds = min(timeit.repeat(lambda: optimizers.step(0.0), number=1, repeat=2))
    return seconds * sum(weight.numel() for weight in train_step.trained) / _TIMED_PARAMETERS


def _suggest_graph(objective: Objective, context: RunContext, tokens_per_second: float) -> None:
    settings = objective.settings
    if context.device.kind != "cuda" or settings.fast.cuda_graph or verify.obstacle_to_graph(objective, context):
        return
    utilisation = tokens_per_second * objective.flops_per_token(settings.longest_row) / context.device.peak_rate
    if utilisation < _IDLE_UTILISATION:
        context.log.note(
            f"This run will use about {utilisation:.1%} of the GPU, since small steps wait for the host. "
            "--set fast.cuda_graph=true may make it several times faster; it is checked first, and falls back."
        )


def _is_plain_cpu_run(train_step: TrainStep) -> bool:
    fast = train_step.settings.fast
    is_alone = train_step.context.device.kind == "cpu" and train_step.context.world.size == 1
    return is_alone and not (fast.compile or fast.cuda_graph or train_step.objective.obstacle("cpu_workers"))


def _cpu_workers(train_step: TrainStep) -> int:
    """Return how many threads share a micro-batch. No timing decides it, so that a resumed run sums alike."""
    settings = train_step.settings
    # Threads would take turns at one random generator, in no fixed order.
    drops_out = settings.model.attention_dropout or any(
        isinstance(part, nn.Dropout) and part.p for part in train_step.model.modules()
    )
    if drops_out or settings.model.width > _WIDEST_FOR_WORKERS or not _is_plain_cpu_run(train_step):
        return 1
    threads = torch.get_num_threads()
    most = min(_MOST_WORKERS, settings.batch_size * settings.seq_len // _LEAST_WORKER_TOKENS)
    return max((count for count in range(1, most + 1) if threads % count == 0), default=1)


def _estimated_execution(train_step: TrainStep) -> Execution:
    settings = train_step.settings
    context = train_step.context
    device = context.device
    workers = _cpu_workers(train_step)
    longest = max(settings.phase_list(), key=lambda phase: phase.seq_len)
    recompute = settings.activation_checkpointing
    if recompute is None:
        recompute = train_step.rows_that_fit(recompute=False) < 1
    rows = max(1, train_step.rows_that_fit(recompute))
    if device.kind == "cpu":
        # A power of two, so that small changes in free memory do not change the sums from one start to the next.
        fitting = 2 ** int(math.log2(rows))
        useful = _CPU_MICRO_TOKENS * max(workers, torch.get_num_threads() // 2) // longest.seq_len
        rows = min(fitting, max(1, useful))
    else:
        # Equal micro-batches are compiled once, so take a divisor of this rank's rows if one is near.
        rank_rows = math.ceil(longest.batch_size / context.replicas.size)
        rows = next((size for size in range(rows, rows // 2, -1) if rank_rows % size == 0), rows)
    return replace(
        train_step.execution,
        micro_tokens=(settings.micro_batch or rows) * longest.seq_len,
        recompute=recompute,
        workers=workers,
        sparse_embeddings=_is_plain_cpu_run(train_step) and not settings.freeze_words,
    )


def _largest_micro_batch(train_step: TrainStep) -> tuple[Batch, int]:
    """Return a batch as large as any that one pass will take, and its rows."""
    settings = train_step.settings
    seq_len = settings.longest_row
    most_rows = max(phase.batch_size * phase.seq_len for phase in settings.phase_list()) // seq_len
    rank_rows = math.ceil(most_rows / train_step.context.replicas.size)
    rows = min(train_step.execution.micro_batch(seq_len), rank_rows)
    return train_step.objective.batch(range(rows), slice(None), seq_len), rows


def _time_trial(train_step: TrainStep, batch: Batch) -> float:
    began = time.perf_counter()
    train_step.trial(batch)
    return time.perf_counter() - began


def _should_compile(train_step: TrainStep, seconds_per_token: float) -> bool:
    settings = train_step.settings
    context = train_step.context
    if settings.fast.compile is not None:
        return settings.fast.compile
    if context.device.kind != "cuda" or train_step.objective.obstacle("compile"):
        return False
    if train_step.execution.sharded_on:  # where a failed compilation cannot fall back
        return False
    per_epoch = train_step.objective.rows_per_epoch(settings.seq_len) * settings.seq_len
    per_second = context.world.size / seconds_per_token
    return budget_in_tokens(settings, per_epoch, per_second) >= _SECONDS_THAT_REPAY_COMPILING * per_second
