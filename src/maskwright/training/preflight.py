"""Before step 1: finds the micro-batch by a trial step, chooses whether to compile, and measures the speed."""

import math
import time
from dataclasses import replace

import torch

from maskwright.config.schema import ResolvedSettings
from maskwright.errors import InputError, MaskwrightError
from maskwright.runtime.context import RunContext
from maskwright.training import memory, verify
from maskwright.training.parallelize import Execution
from maskwright.training.step import TrainStep, safest
from maskwright.training.task import Batch

# For two threads. Beyond this a CPU gained no speed on small models, only cache misses and memory.
_CPU_MICRO_TOKENS = 2048
# Guesses: compiling takes about a minute, and the optimizer and the loader add to what a trial step takes.
_SECONDS_THAT_REPAY_COMPILING = 600
_STEP_OVERHEAD = 1.15


def tune_execution(train_step: TrainStep) -> float:
    """Choose the micro-batch, activation checkpointing and compiling. Returns the seconds that a token will take."""
    settings = train_step.settings
    context = train_step.context
    world = context.world
    train_step.set_execution(_estimated_execution(settings, context))

    context.stage("trying a step")
    try:
        exact = replace(_largest_micro_batch(train_step), candidates={})  # the full softmax needs the most memory
        seconds = _time_trial(train_step, exact)
    except MaskwrightError as error:
        if error.code == "out-of-memory":
            raise InputError("wont-fit", error.message, error.fix) from None
        raise
    train_step.set_execution(safest(world.all_gather_object(train_step.execution), world.rank))
    if train_step.execution.recompute and settings.activation_checkpointing is None:
        context.log.note("Activation checkpointing is on: one row would not fit without it.")

    batch = _largest_micro_batch(train_step)
    tokens = len(batch.rows["ids"]) * settings.longest_row
    if seconds < 1 or context.device.kind != "cpu":  # the first trial also paid for loading kernels
        seconds = _time_trial(train_step, batch)
    if world.broadcast_object(_should_compile(train_step, seconds / tokens)):
        verify.compile_if_correct(train_step, batch)
        context.device.forget_peak_memory()
        seconds = _time_trial(train_step, batch)
    return world.broadcast_object(_STEP_OVERHEAD * seconds / tokens / world.size)


def _estimated_execution(settings: ResolvedSettings, context: RunContext) -> Execution:
    device = context.device
    longest = max(settings.phase_list(), key=lambda phase: phase.seq_len)
    recompute = settings.activation_checkpointing
    if recompute is None:
        recompute = memory.estimate(settings, device, recompute=False).rows_within(device.memory) < 1
    rows = max(1, memory.estimate(settings, device, recompute).rows_within(device.memory))
    if device.kind == "cpu":
        # A power of two, so that small changes in free memory do not change the sums from one start to the next.
        fitting = 2 ** int(math.log2(rows))
        useful = _CPU_MICRO_TOKENS * max(1, torch.get_num_threads() // 2) // longest.seq_len
        rows = min(fitting, max(1, useful))
    else:
        # Equal micro-batches are compiled once, so take a divisor of this rank's rows if one is near.
        rank_rows = math.ceil(longest.batch_size / context.world.size)
        rows = next((size for size in range(rows, rows // 2, -1) if rank_rows % size == 0), rows)
    return Execution(micro_tokens=(settings.micro_batch or rows) * longest.seq_len, recompute=recompute)


def _largest_micro_batch(train_step: TrainStep) -> Batch:
    settings = train_step.settings
    seq_len = settings.longest_row
    most_rows = max(phase.batch_size * phase.seq_len for phase in settings.phase_list()) // seq_len
    rank_rows = math.ceil(most_rows / train_step.context.world.size)
    rows = min(train_step.execution.micro_batch(seq_len), rank_rows)
    return train_step.task.batch(range(rows), slice(None), seq_len)


def _time_trial(train_step: TrainStep, batch: Batch) -> float:
    began = time.perf_counter()
    train_step.trial(batch)
    return time.perf_counter() - began


def _should_compile(train_step: TrainStep, seconds_per_token: float) -> bool:
    settings = train_step.settings
    context = train_step.context
    if settings.fast.compile is not None:
        return settings.fast.compile
    if context.device.kind != "cuda" or settings.task:
        return False
    unit, amount = settings.budget
    if unit == "time":
        return amount >= _SECONDS_THAT_REPAY_COMPILING
    tokens_per_unit = {
        "tokens": 1,
        "steps": settings.batch_size * settings.seq_len,
        "epochs": train_step.task.rows_per_epoch(settings.seq_len) * settings.seq_len,
    }
    seconds = amount * tokens_per_unit[unit] * seconds_per_token / context.world.size
    return seconds >= _SECONDS_THAT_REPAY_COMPILING
