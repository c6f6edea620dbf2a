"""Before step 1: find the micro-batch by a real step, choose whether to compile, and measure the pace."""

import math
import time
from pathlib import Path

import torch

from maskwright import files
from maskwright.errors import InputError, MaskwrightError
from maskwright.training import checkpoint_format, memory, verify
from maskwright.training.schedule import budget
from maskwright.training.step import TrainStep
from maskwright.training.task import Batch

# Beyond this a CPU gains no speed, only cache misses and memory.
_CPU_MICRO_TOKENS = 2048
_SECONDS_THAT_REPAY_COMPILING = 600


def rehearse(train_step: TrainStep) -> float:
    """Sets the updater's micro-batch, activation checkpointing and compiler. Returns the seconds a token takes."""
    settings, context, encoder = train_step.settings, train_step.context, train_step.model.encoder
    longest = max(settings.phase_list(), key=lambda phase: phase.seq_len)
    fitting = memory.estimate(settings, context.device, False).rows_within(context.device.memory)
    encoder.recompute = fitting < 1 if settings.activation_checkpointing is None else settings.activation_checkpointing
    rows = max(1, memory.estimate(settings, context.device, encoder.recompute).rows_within(context.device.memory))
    if context.device.kind == "cpu":
        # A power of two, so that small changes in free memory do not change the sums from one start to the next.
        rows = min(
            2 ** int(math.log2(rows)),
            max(1, _CPU_MICRO_TOKENS * max(1, torch.get_num_threads() // 2) // longest.seq_len),
        )
    else:
        # Equal micro-batches are compiled once.
        share = math.ceil(longest.batch_size / context.world.size)
        rows = next((size for size in range(rows, rows // 2, -1) if share % size == 0), rows)
    train_step.micro_tokens = (settings.micro_batch or rows) * longest.seq_len

    context.log.stage("trying a step")
    try:
        seconds = _timed(train_step, _worst_batch(train_step, longest.seq_len), exact=True)
    except MaskwrightError as error:
        raise InputError("wont-fit", error.message, error.fix) if error.code == "out-of-memory" else error from None
    shared = context.world.all_gather_object((train_step.micro_tokens, encoder.recompute))
    train_step.micro_tokens, encoder.recompute = min(tokens for tokens, _ in shared), any(flag for _, flag in shared)
    if encoder.recompute and settings.activation_checkpointing is None:
        context.log.note("Activation checkpointing is on: one row would not fit without it.")

    batch = _worst_batch(train_step, longest.seq_len)
    slots = len(batch.rows["ids"]) * longest.seq_len
    if seconds < 1 or context.device.kind != "cpu":  # the first pass also paid for loading kernels
        seconds = _timed(train_step, batch, exact=False)
    if context.world.broadcast_object(_should_compile(train_step, seconds / slots)):
        verify.compile_model(train_step, batch)
        context.device.forget_peak_memory()
        seconds = _timed(train_step, batch, exact=False)
    return context.world.broadcast_object(1.15 * seconds / slots / context.world.size)


def require_disk(run: Path, train_step: TrainStep) -> None:
    weights = checkpoint_format.size_of(train_step.model.state_dict())
    one = weights + checkpoint_format.size_of(train_step.optimizer.state)
    settings, kept = train_step.settings, train_step.settings.keep_checkpoints
    if settings.steps and isinstance(settings.save_every, int):
        kept = min(kept, settings.steps // settings.save_every + 2)
    # Those kept, the one before the decay, and one being written.
    wanted = max(1, kept + 2 - len(checkpoint_format.folders(run)))
    purpose = f"{wanted} checkpoints (keep_checkpoints is {settings.keep_checkpoints}) and the exported model"
    files.require_room(run, wanted * one + weights, purpose)


def _worst_batch(train_step: TrainStep, seq_len: int) -> Batch:
    most = max(phase.batch_size * phase.seq_len for phase in train_step.settings.phase_list()) // seq_len
    rows = min(train_step.micro_batch(seq_len), math.ceil(most / train_step.context.world.size))
    return train_step.task.batch(range(rows), slice(None), seq_len)


def _timed(train_step: TrainStep, batch: Batch, exact: bool) -> float:
    began = time.perf_counter()
    train_step.rehearse(batch, use_shortcuts=not exact)
    return time.perf_counter() - began


def _should_compile(train_step: TrainStep, seconds_per_token: float) -> bool:
    settings, context = train_step.settings, train_step.context
    if settings.fast.compile is not None:
        return settings.fast.compile
    unit, amount = budget(settings)
    rows_per_unit = {"steps": settings.batch_size or 1, "epochs": train_step.task.rows_per_epoch(settings.seq_len)}
    tokens = amount * settings.seq_len * rows_per_unit[unit] if unit in rows_per_unit else amount
    seconds = amount if unit == "time" else tokens * seconds_per_token / context.world.size
    return context.device.kind == "cuda" and not settings.task and seconds >= _SECONDS_THAT_REPAY_COMPILING
