"""Starting a training job: in this process, as one rank of a launcher's job, or on every local device."""

import pickle
import signal
import tempfile
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from maskwright import recipes
from maskwright.config.request import make_settings
from maskwright.errors import MaskwrightError, Stopped
from maskwright.health.verdict import assess
from maskwright.planning.plan import RunRequest
from maskwright.results import Trained
from maskwright.run import directory, output_folder, ranks
from maskwright.run.session import announce_torch, last_words, session
from maskwright.runtime import launchers
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.events import Finding
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log


def train(job: RunRequest) -> Trained:
    settings, launch, history = make_settings(job.request), launchers.detect(), History()
    launchers.check(settings.processes)
    if settings.recipe and settings.size:
        recipes.load(settings.recipe).sized(settings.size)
    with session(history) as log:
        announce_torch(log)
        from maskwright.planning import corpora

        corpora.check_inputs(settings)
        from maskwright.runtime import device

        kind = device.choose_kind(settings.device, log, insist=job.needs_gpu)
        processes = settings.processes or (device.count(kind) if launch.launcher in ("none", "srun") else 1)
        with output_folder.created(job.out):
            if launch.size == 1 and processes > 1:
                return _on_local_devices(replace(job, request=job.request | {"device": kind}), processes, log)
            return _as_one_rank(job, kind, ProcessGroup(launch), history, log)


def _as_one_rank(job: RunRequest, kind: str, world: ProcessGroup, history: History, log: Log) -> Trained:
    from maskwright.run import train as run_train
    from maskwright.runtime.device import count, open_device
    from maskwright.training.task import RunContext

    def give_up(error: MaskwrightError) -> None:
        directory.record_failure(error, history, log)
        last_words[-1](error)

    device = open_device(kind, make_settings(job.request), world)
    with (
        directory.owned(job, history, log) if world.is_main else nullcontext(),
        ranks.as_rank(world, job.request, job.out, device, log, give_up),
    ):
        if world.size > 1 and "processes" not in job.request and (idle := count(kind) - world.local_size) > 0:
            message = f"{idle} of this node's {count(kind)} GPUs stay idle: each rank uses one."
            fix = f"Start {count(kind)} ranks on each node; or, if that is meant, pass --processes {world.local_size}."
            log.emit(Finding("idle-devices", "warning", message, fix))
        run_train.run(job, RunContext(device, world, log), history)
        return world.broadcast_object(_result(job, history))


def _result(job: RunRequest, history: History) -> Trained:
    status, last = assess(history), history.evals[-1] if history.evals else None
    return Trained(
        state="planned" if job.dry_run else "finished",
        out=str(job.out),
        model=None if job.dry_run else str(job.out / "model"),
        step=status.step,
        health=status.health,
        verdict=status.verdict,
        loss=status.loss,
        baseline=status.baseline,
        findings=status.findings,
        plan={name: value for name, value in asdict(history.plan).items() if name != "time"} if history.plan else {},
        metrics=last.metrics if last else {},
        baselines=last.trivial_metrics if last else {},
    )


def _on_local_devices(job: RunRequest, processes: int, log: Log) -> Trained:
    """The ranks get the job, and leave their outcomes, in a folder that only this user can open."""
    from maskwright.runtime import spawn

    log.stage(f"starting {processes} processes")
    log.speaks = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        exit_codes = spawn.run("maskwright.run.worker", folder, processes, log)
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("outcome-*"))]
    errors = [outcome for outcome in outcomes if isinstance(outcome, MaskwrightError)]
    if errors:
        error = min(errors, key=lambda error: (error.told_elsewhere, error.code == "missing-rank"))
        error.told_elsewhere = False
        raise error
    if outcomes and isinstance(outcomes[0], Trained):
        return outcomes[0]
    if log.stop_signal:
        raise Stopped("stopped", f"Stopped by {log.stop_signal} while starting.", "Repeat the command to resume.")
    endings = (
        f"rank {rank}: {signal.Signals(-code).name if code < 0 else f'exit {code}'}"
        for rank, code in exit_codes.items()
    )
    raise MaskwrightError(
        "killed", f"The job's processes ended early ({'; '.join(endings)}).", "Repeat the command to resume."
    )
