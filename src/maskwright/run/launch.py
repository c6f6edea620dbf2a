"""Starts a training run: in this process, as one rank of a launcher's job, or on every local device.

Modules that load torch are imported late, so that bad input is refused and progress shows before that wait.
"""

import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from maskwright import extras, recipes
from maskwright.errors import InputError, MaskwrightError, Stopped
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.directory import ENTRIES, RunDirectory, record_for_rank_0
from maskwright.run.session import FatalHandler, Session, as_rank, open_session
from maskwright.run.spawn import run_workers
from maskwright.runtime import launchers, watchdog
from maskwright.runtime.context import RunContext
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage import output_folder
from maskwright.storage.buckets import outputs
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log


def launch(request: RunRequest, on_fatal: FatalHandler | None = None) -> Trained:
    settings = request.settings
    place = launchers.detect()
    launchers.check(settings.processes)
    if settings.recipe and settings.size:
        recipes.load(settings.recipe).sized(settings.size)  # refuses a wrong name
    for tracker in settings.tracker:
        extras.require(tracker, f"--tracker {tracker}")
    with open_session(on_fatal) as session:
        session.announce_torch()
        from maskwright.planning import corpora

        corpora.check_inputs(settings, session.log, session.stop)
        if request.plan_for is not None:
            from maskwright.run import dry_run

            on_cpu = settings.model_copy(update={"device": "cpu"})
            return dry_run.plan_elsewhere(request, request.plan_for, session.inference_context(on_cpu))
        from maskwright.runtime import device, xla

        wanted = _wanted_processes(settings.processes, place)
        kind = device.choose_kind(settings.device, session.log, insist=request.needs_gpu, processes=wanted)
        processes = wanted or device.count(kind)
        if kind == "xla":
            place = xla.place(place, processes)
        session.stop.check("starting")
        with output_folder.created(request.out):
            if processes > 1:
                return run_workers(replace(request, given=request.given | {"device": kind}), processes, session)
            return _run_as_one_rank(request, kind, ProcessGroup(place), session)


def _wanted_processes(requested: int | None, place: launchers.Launch) -> int | None:
    """Return how many processes this one is to start; None for one on each device."""
    if place.size > 1 or not (requested or place.launcher in ("none", "srun")):
        return 1
    if sys.platform == "win32":
        if (requested or 1) > 1:
            message = f"--processes {requested} cannot apply: on Windows, torch has no NCCL."
            raise InputError("bad-setting", message, "Drop it, or train under WSL.")
        return 1
    return requested


def _run_as_one_rank(request: RunRequest, kind: str, world: ProcessGroup, session: Session) -> Trained:
    from maskwright.run.train import train
    from maskwright.runtime import device, matmul

    directory = RunDirectory(request.out, session.history, session.log)

    def record(error: MaskwrightError) -> None:
        if world.is_main:
            directory.record_failure(error)
        else:
            record_for_rank_0(request.out, error, session.log.step)

    def on_stall(error: MaskwrightError) -> None:
        with suppress(TimeoutError):
            watchdog.unless_hung(partial(record, error))
        session.on_fatal(error)

    with ExitStack() as stack:
        if kind == "cpu":
            stack.enter_context(matmul.fastest_exact_products())
        context = RunContext(world, session.log, session.stop, device.open_device(kind, request.settings, world))
        if world.is_main:
            stack.enter_context(directory.output.locked())
        mirrored = outputs.mirrored(request.destination, ENTRIES, context, lambda: directory.has_started)
        complete_upload = stack.enter_context(mirrored)
        if world.is_main:
            stack.enter_context(directory.owned(request.dry_run, request.settings.tracker))
        stack.enter_context(as_rank(context, context.device, request.given, request.out, on_stall))
        if (world.size > 1 or sys.platform == "win32") and "processes" not in request.given:
            _warn_of_idle_devices(device.count(kind), world.local_size, session.log)
        context = replace(context, device=device.in_shared_precision(context.device, world))
        # A launcher may end rank 0 once another has left, so they all stay until the upload is complete.
        try:
            result = train(request, context, directory)
        except Stopped:
            complete_upload()
            raise
        complete_upload()
        return world.broadcast_object(result)


def _warn_of_idle_devices(devices: int, ranks: int, log: Log) -> None:
    if devices > ranks:
        message = f"{devices - ranks} of this node's {devices} GPUs stay idle: each rank uses one."
        fix = f"Start {devices} ranks on each node; or, if that is meant, pass --processes {ranks}."
        if sys.platform == "win32":
            fix = "On Windows, torch has no NCCL: train under WSL; or, if that is meant, pass --processes 1."
        log.emit(Finding("idle-devices", "warning", message, fix))
