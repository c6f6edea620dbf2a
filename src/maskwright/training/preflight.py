"""Before step 1: find the micro-batch by a real step, prove each fast path, and measure the pace."""

import math
import time
from pathlib import Path

import torch
from torch import nn

from maskwright import files
from maskwright.config.schema import Settings
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.events import Finding
from maskwright.training import checkpoints, memory
from maskwright.training.optimizer import Optimizer
from maskwright.training.schedule import budget
from maskwright.training.task import Batch, Site
from maskwright.training.update import Updater

# Beyond this a CPU gains no speed, only cache misses and memory.
_CPU_MICRO_TOKENS = 2048
_SECONDS_THAT_REPAY_COMPILING = 600


def can_fuse(settings: Settings, site: Site) -> bool:
    if not settings.fast.fused_optimizer or site.device.kind == "xla":
        return False
    results = []
    try:
        for fused in (False, True):
            layer = nn.Linear(4, 4, bias=False, device=site.device.where)
            nn.init.ones_(layer.weight).grad = torch.linspace(-1, 1, 16, device=site.device.where).view(4, 4)
            Optimizer(layer, settings.optimizer.model_copy(update={"name": "adamw"}), fused).step(0.1)
            results.append(layer.weight)
    except RuntimeError as error:
        return _fall_back(site, "fused_optimizer", first_line(error))
    return torch.allclose(results[0], results[1], atol=1e-5) or _fall_back(
        site, "fused_optimizer", "its step differs from the plain one"
    )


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
    if site.world.agree(_should_compile(updater, seconds / slots)):
        _compile(updater, batch)
        seconds = 0
    if seconds < 1:  # the first pass also paid for loading kernels
        seconds = _timed(updater, batch, exact=False)
    return site.world.agree(1.15 * seconds / slots / site.world.size)


def require_disk(run: Path, updater: Updater) -> None:
    weights = checkpoints.size_of(updater.model.state_dict())
    one = weights + checkpoints.size_of(updater.optimizer.state)
    # Those kept, the one before the decay, and one being written.
    wanted = max(1, updater.settings.keep_checkpoints + 2 - len(checkpoints.folders(run)))
    files.require_room(run, wanted * one + weights, f"{wanted} checkpoints and the exported model")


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


def _compile(updater: Updater, batch: Batch) -> None:
    updater.site.log.stage("compiling")
    plain = updater.losses.function
    updater.model.eval()  # the compiler draws other dropout masks
    losses, norm = updater.rehearse(batch, use_shortcuts=True)
    updater.losses.function = torch.compile(plain, dynamic=False)
    try:
        compiled_losses, compiled_norm = updater.rehearse(batch, use_shortcuts=True)
        tolerance = 1e-3 if updater.site.device.precision == "fp32" else 5e-2
        pairs = zip([*losses, norm], [*compiled_losses, compiled_norm], strict=True)
        problem = (
            ""
            if all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs)
            else "its results differ from the plain path's"
        )
    except RuntimeError as error:
        problem = first_line(error)
    updater.model.train()
    if problem:
        updater.losses.function = plain
        _fall_back(updater.site, "compile", problem)


def _fall_back(site: Site, setting: str, reason: str) -> bool:
    message = f"fast.{setting} failed its check ({reason}), so the plain path is used."
    site.log.emit(
        Finding(
            "slow-path", "warning", message, f"Pass --set fast.{setting}=false to skip the attempt.", subject=setting
        )
    )
    return False
