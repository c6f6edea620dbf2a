"""Before step 1: finds the micro-batch by a trial step, takes the fast paths that pay, and measures the speed."""

import math
import time
import timeit
from dataclasses import replace

import torch
from torch import nn

from maskwright.errors import InputError, MaskwrightError
from maskwright.training import fast_paths
from maskwright.training.objective import Batch
from maskwright.training.optimizer import Optimizers
from maskwright.training.parallelize import Execution
from maskwright.training.schedule import budget_in_tokens
from maskwright.training.step import TrainStep, safest

# For two threads, or one worker. Beyond this a CPU gained no speed on small models, only cache misses and memory.
_CPU_MICRO_TOKENS = 2048
# A guess at what the loader and the log add to a trial step.
_STEP_OVERHEAD = 1.15
_TIMED_PARAMETERS = 1 << 20


def tune_execution(train_step: TrainStep) -> tuple[float, list[str]]:
    """Choose how steps are computed. Returns the seconds that a token will take, and the plan's lines on that."""
    settings = train_step.settings
    context = train_step.context
    objective = train_step.objective
    world = context.world
    objective.fixed_shapes |= bool(settings.fast.compile)
    train_step.set_execution(safest(world.all_gather_object(_estimated_execution(train_step)), world.rank))

    context.stage("trying a step")
    try:
        choices = [fast_paths.take_workers(train_step)]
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
    per_second = tokens * world.size / seconds
    per_epoch = objective.rows_per_epoch(settings.seq_len) * settings.seq_len
    run_seconds = world.broadcast_object(budget_in_tokens(settings, per_epoch, per_second) / per_second)
    choices.append(fast_paths.take_compiler(train_step, batch, run_seconds))
    if train_step.execution.compile:
        context.device.forget_peak_memory()
        seconds = _time_trial(train_step, batch)
    flops = batch.tokens * objective.flops_per_token(settings.longest_row)
    choices.append(fast_paths.take_graph(train_step, flops / seconds / context.device.peak_rate, run_seconds))

    if context.replicas.size > 1 and not train_step.execution.sharded_on:
        # DDP rearranges its buckets after its first pass. Taking that pass here keeps its sums the same after a resume.
        train_step.set_execution(replace(train_step.execution, data_parallel=True))
        train_step.trial(batch)
    # Validation divides its batches over the ranks, which must cut them alike.
    train_step.set_execution(safest(world.all_gather_object(train_step.execution), world.rank))
    if objective.sizes:  # the trial's examples may be far shorter than most
        seconds *= objective.sizes.tokens_per_row * rows / batch.rows["ids"].numel()
    step_tokens = settings.batch_size * settings.seq_len
    per_token = _STEP_OVERHEAD * seconds / tokens / context.replicas.size + _update_seconds(train_step) / step_tokens
    if train_step.execution.graphed:
        per_token = _time_graph(train_step)
    return world.broadcast_object(per_token), list(filter(None, choices))


def _update_seconds(train_step: TrainStep) -> float:
    """Estimate the optimizer's time on a CPU, where a large vocabulary can make it most of a small batch's step."""
    if train_step.context.device.kind != "cpu":
        return 0.0
    stand_in = nn.Module()
    stand_in.weight = nn.Parameter(torch.zeros(1, _TIMED_PARAMETERS))
    stand_in.weight.grad = torch.ones(1, _TIMED_PARAMETERS)
    optimizers = Optimizers(stand_in, train_step.settings.optimizer)
    seconds = min(timeit.repeat(lambda: optimizers.step(0.0), number=1, repeat=2))
    moments = [tensor for name, tensor in train_step.optimizers.named_state().items() if name.endswith(".mean")]
    return seconds * sum(moment.numel() for moment in moments) / _TIMED_PARAMETERS


def _estimated_execution(train_step: TrainStep) -> Execution:
    settings = train_step.settings
    context = train_step.context
    device = context.device
    longest = max(settings.phase_list(), key=lambda phase: phase.seq_len)
    recompute = settings.activation_checkpointing
    if recompute is None:
        recompute = train_step.rows_that_fit(recompute=False) < 1
    needs = train_step.memory_needs(recompute)
    rows = max(1, needs.rows_within(device.memory))
    if device.kind == "cpu":
        # A power of two, so that small changes in free memory do not change the sums from one start to the next.
        fitting = 2 ** int(math.log2(rows))
        shares = max(fast_paths.cpu_workers(train_step), torch.get_num_threads() // 2)
        rows = min(fitting, max(1, _CPU_MICRO_TOKENS * shares // longest.seq_len))
    else:
        # Equal micro-batches are compiled once, so take a divisor of this rank's rows if one is near.
        rank_rows = math.ceil(longest.batch_size / context.replicas.size)
        rows = next((size for size in range(rows, rows // 2, -1) if rank_rows % size == 0), rows)
    has_room_for_a_copy = needs.rows_within(device.memory - needs.fixed["gradients"]) >= 1
    execution = replace(
        train_step.execution,
        micro_tokens=(settings.micro_batch or rows) * longest.seq_len,
        # A stock class may recompute, or share gradients, in ways that only `backward` allows for.
        in_place=context.world.size > 1 or settings.model.traits.is_stock or not has_room_for_a_copy,
        sparse_embeddings=fast_paths.is_plain_cpu_run(train_step) and not settings.freeze_words,
    )
    return execution.recomputing() if recompute else execution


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


def _time_graph(train_step: TrainStep) -> float:
    """Capture the first batch's graph, and return its seconds for a token. A loss scale of NaN skips the update."""
    phase = train_step.settings.phase_list()[0]
    batch = train_step.objective.batch(range(phase.batch_size), slice(None), phase.seq_len)
    seconds = timeit.repeat(lambda: train_step(batch, batch.targets, 1, 0.0, math.nan)(), number=1, repeat=2)
    return min(seconds) / (phase.batch_size * phase.seq_len)
