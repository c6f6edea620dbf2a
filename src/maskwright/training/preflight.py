"""Before step 1: find the micro-batch by a real step, choose whether to compile, and measure the pace."""

import math
import time
from pathlib import Path

import torch

from maskwright import files
from maskwright.errors import InputError, MaskwrightError
from maskwright.training import checkpoint_format, memory, verify
from maskwright.training.schedule import budget
from maskwright.training.step import Updater
from maskwright.training.task import Batch

# Beyond this a CPU gains no speed, only cache misses and memory.
_CPU_MICRO_TOKENS = 2048
_SECONDS_THAT_REPAY_COMPILING = 600


def rehearse(updater: Updater) -> float:
    """Sets the updater's micro-batch, activation checkpointing and compiler. Returns the seconds a token takes."""
    settings, site, encoder = updater.settings, updater.site, updater.model.encoder
    longest = max(settings.phase_list(), key=lambda phase: phase.seq_len)
    fitting = memory.estimate(settings, site.device, False).rows_within(site.device.memory)
    encoder.recompute = fitting < 1 if settings.activation_checkpointing is None else settings.activation_checkpointing
    rows = max(1, memory.estimate(settings, site.device, encoder.recompute).rows_within(site.device.memory))
    if site.device.kind == "cpu":
        # A power of two, so that small changes in free memory do not change the sums from one start to the next.
        rows = min(
            2 ** int(math.log2(rows)),
            max(1, _CPU_MICRO_TOKENS * max(1, torch.get_num_threads() // 2) // longest.seq_len),
        )
    else:
        # Equal micro-batches are compiled once.
        share = math.ceil(longest.batch_size / site.world.size)
        rows = next((size for size in range(rows, rows // 2, -1) if share % size == 0), rows)
    updater.micro_tokens = (settings.micro_batch or rows) * longest.seq_len

    site.log.stage("trying a step")
    try:
        seconds = _timed(updater, _worst_batch(updater, longest.seq_len), exact=True)
    except MaskwrightError as error:
        raise InputError("wont-fit", error.message, error.fix) if error.code == "out-of-memory" else error from None
    shared = site.world.exchange((updater.micro_tokens, encoder.recompute))
    updater.micro_tokens, encoder.recompute = min(tokens for tokens, _ in shared), any(flag for _, flag in shared)
    if encoder.recompute and settings.activation_checkpointing is None:
        site.log.note("Activation checkpointing is on: one row would not fit without it.")

    batch = _worst_batch(updater, longest.seq_len)
    slots = len(batch.rows["ids"]) * longest.seq_len
    if seconds < 1 or site.device.kind != "cpu":  # the first pass also paid for loading kernels
        seconds = _timed(updater, batch, exact=False)
    if site.world.agree(_should_compile(updater, seconds / slots)):
        verify.compile_model(updater, batch)
        site.device.forget_peak_memory()
        seconds = _timed(updater, batch, exact=False)
    return site.world.agree(1.15 * seconds / slots / site.world.size)


def require_disk(run: Path, updater: Updater) -> None:
    weights = checkpoint_format.size_of(updater.model.state_dict())
    one = weights + checkpoint_format.size_of(updater.optimizer.state)
    settings, kept = updater.settings, updater.settings.keep_checkpoints
    if settings.steps and isinstance(settings.save_every, int):
        kept = min(kept, settings.steps // settings.save_every + 2)
    # Those kept, the one before the decay, and one being written.
    wanted = max(1, kept + 2 - len(checkpoint_format.folders(run)))
    purpose = f"{wanted} checkpoints (keep_checkpoints is {settings.keep_checkpoints}) and the exported model"
    files.require_room(run, wanted * one + weights, purpose)


def _worst_batch(updater: Updater, seq_len: int) -> Batch:
    most = max(phase.batch_size * phase.seq_len for phase in updater.settings.phase_list()) // seq_len
    rows = min(updater.micro_batch(seq_len), math.ceil(most / updater.site.world.size))
    return updater.task.batch(range(rows), slice(None), seq_len)


def _timed(updater: Updater, batch: Batch, exact: bool) -> float:
    began = time.perf_counter()
    updater.rehearse(batch, use_shortcuts=not exact)
    return time.perf_counter() - began


def _should_compile(updater: Updater, seconds_per_token: float) -> bool:
    settings, site = updater.settings, updater.site
    if settings.fast.compile is not None:
        return settings.fast.compile
    unit, amount = budget(settings)
    rows_per_unit = {"steps": settings.batch_size or 1, "epochs": updater.task.rows_per_epoch(settings.seq_len)}
    tokens = amount * settings.seq_len * rows_per_unit[unit] if unit in rows_per_unit else amount
    seconds = amount if unit == "time" else tokens * seconds_per_token / site.world.size
    return site.device.kind == "cuda" and not settings.task and seconds >= _SECONDS_THAT_REPAY_COMPILING
