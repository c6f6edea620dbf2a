"""Chooses a step's executors: worker threads, the compiler and a CUDA graph. Each says why, for the plan."""

from dataclasses import replace

import torch

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.runtime.device import Device
from maskwright.training import graph_check, verify
from maskwright.training.coupled_step import CoupledStep
from maskwright.training.objective import Batch, Objective
from maskwright.training.step import TrainStep, report_fallback

GRAPH_DEVICES = ("cuda",)
# Measured on two cores only. The limits are guesses at where Python's lock, or the copies of the gradient, cost more
# than workers gain.
_WIDEST_FOR_WORKERS = 384
_LEAST_WORKER_TOKENS = 1024
_MOST_WORKERS = 8
# FlexAttention skips blocks of 128 by 128, so shorter rows have little to skip.
_SHORTEST_ROW_WITH_GAPS = 512
# Guesses: compiling takes about a minute, and a child process ten seconds to open the GPU and try a graph.
SECONDS_THAT_REPAY_COMPILING = 600
_SECONDS_THAT_REPAY_A_CHILD = 15
# On an H100, `mini` runs at 1% of the peak and gains sevenfold from a graph; `base`, at 26%, gains nothing.
_IDLE_UTILISATION = 0.1


def is_plain_cpu_run(train_step: TrainStep) -> bool:
    settings = train_step.settings
    is_alone = train_step.context.device.kind == "cpu" and train_step.context.world.size == 1
    wants_other_path = settings.fast.compile or settings.fast.cuda_graph
    return is_alone and not (wants_other_path or train_step.objective.obstacle("cpu_workers", settings))


def cpu_workers(train_step: TrainStep) -> int:
    """Return how many threads should share a micro-batch. No timing decides it, so that a resumed run sums alike."""
    settings = train_step.settings
    if not settings.fast.cpu_workers or settings.model.width > _WIDEST_FOR_WORKERS or not is_plain_cpu_run(train_step):
        return 1
    threads = torch.get_num_threads()
    most = min(_MOST_WORKERS, settings.batch_size * settings.seq_len // _LEAST_WORKER_TOKENS)
    return max((count for count in range(1, most + 1) if threads % count == 0), default=1)


def take_workers(train_step: TrainStep) -> str | None:
    workers = cpu_workers(train_step)
    if workers == 1 or train_step.execution.in_place:
        return None
    batch = train_step.objective.batch(range(2 * workers), slice(None), train_step.settings.seq_len)
    if problem := verify.switch_if_same(train_step, replace(train_step.execution, workers=workers), [batch]):
        report_fallback(train_step.context, "cpu_workers", problem)
        return None
    return f"{workers} threads each take a share of the batch, since its operations are too short to divide."


def take_compiler(train_step: TrainStep, batch: Batch, run_seconds: float) -> str | None:
    """Switch to the fastest compiled path that is right, if the run is long enough to repay that."""
    context = train_step.context
    why = "as fast.compile asks"
    if train_step.settings.fast.compile is None and context.device.kind == "cuda":
        obstacle = train_step.objective.obstacle("compile", train_step.settings)
        if train_step.execution.sharded_on:
            obstacle = "a sharded model could not fall back if that failed"
        if run_seconds < SECONDS_THAT_REPAY_COMPILING:
            obstacle = obstacle or "the run is too short to repay it"
        if obstacle:
            return f"Not compiled: {obstacle}."
        why = "since the run is long enough to repay it"
    elif not train_step.settings.fast.compile:
        return None
    context.stage("compiling")
    for path in ["variable_length", "compile"] if _wants_variable_length(train_step) else ["compile"]:
        compiled = replace(train_step.execution, compile=True, flex_attention=path == "variable_length")
        if not (problem := verify.switch_if_same(train_step, compiled, [batch])):
            return f"Compiled{', with variable-length attention' * compiled.flex_attention}, {why}."
        report_fallback(context, path, problem)
    return None


def _wants_variable_length(train_step: TrainStep) -> bool:
    settings = train_step.settings
    wanted = settings.fast.variable_length
    if wanted is None:
        wanted = train_step.context.device.kind == "cuda" and settings.longest_row >= _SHORTEST_ROW_WITH_GAPS
    return wanted and not settings.model.attention_dropout  # FlexAttention has none


def take_graph(train_step: TrainStep, utilisation: float, run_seconds: float) -> str | None:
    """Switch to CUDA graphs if steps would wait for the host, and a child process has shown them to be right."""
    context = train_step.context
    objective = train_step.objective
    wanted = train_step.settings.fast.cuda_graph
    if not (wanted or (wanted is None and context.device.kind in GRAPH_DEVICES)):
        return None
    idle = f"a plain step uses {utilisation:.1%} of the device"
    if not wanted and utilisation >= _IDLE_UTILISATION:
        return f"No CUDA graph: {idle}, and so does not wait for the host."
    had_fixed_shapes = objective.fixed_shapes
    objective.fixed_shapes = True
    job = graph_check.Job(objective.without_data(), train_step.execution, _first_batches(train_step), context.device)
    answer = graph_check.remembered(job)
    obstacle = obstacle_to_graph(type(objective), train_step.settings, context.device, context.world.size)
    tokens = max(batch.rows["ids"].numel() for batch in job.batches)
    if isinstance(train_step, CoupledStep) and not train_step.can_keep_activations(tokens):
        obstacle = obstacle or "a loss over the whole batch needs all of it in one pass"
    if not (obstacle or wanted or answer) and run_seconds < _SECONDS_THAT_REPAY_A_CHILD:
        obstacle = f"a run of {units.duration(run_seconds)} would not repay its check"
    problem = obstacle or (answer or graph_check.ask(job, context)).problem
    if not problem:
        train_step.set_execution(replace(train_step.execution, graphed=True))
        why = "as fast.cuda_graph asks" if wanted else f"since {idle}"
        return (
            f"Each step is one CUDA graph, {why}. It passed its check {'in an earlier run' if answer else 'just now'}."
        )
    objective.fixed_shapes = had_fixed_shapes
    if wanted or not obstacle:
        report_fallback(context, "cuda_graph", problem)
    return f"No CUDA graph, though {idle}: {problem}."


def _first_batches(train_step: TrainStep) -> list[Batch]:
    """Return a few batches to try. The last is scored as the run's closing steps are."""
    phase = train_step.settings.phase_list()[0]
    rows = (range(step * phase.batch_size, (step + 1) * phase.batch_size) for step in range(3))
    *first, last = (train_step.objective.batch(each, slice(None), phase.seq_len) for each in rows)
    return [*first, replace(last, candidates={})]


def obstacle_to_graph(objective: type[Objective], settings: Settings, device: Device, processes: int) -> str | None:
    """Say why such a run cannot be a CUDA graph, as far as is known before it has a model."""
    obstacles = {
        f"it is not for {device.kind}": device.kind not in (*GRAPH_DEVICES, "cpu"),
        "it takes one process": processes > 1,
        "fp16's loss scale needs each step's result at once": device.precision == "fp16",
    }
    own = objective.obstacle("cuda_graph", settings)
    return own or next((reason for reason, holds in obstacles.items() if holds), None)
