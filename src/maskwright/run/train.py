"""One rank's part in a training command, from the checkpoint or the first weights to the exported model."""

import time
from contextlib import closing
from pathlib import Path

import torch

from maskwright import files, units
from maskwright.config import consistency
from maskwright.config.request import resumed, to_yaml
from maskwright.config.schema import Settings
from maskwright.data.corpus.build import require_same
from maskwright.errors import InputError
from maskwright.hf import export
from maskwright.model.model import Model
from maskwright.planning import finetune, pretrain
from maskwright.planning.plan import RunPlan, RunRequest
from maskwright.run import directory, resume
from maskwright.telemetry.events import End, Resume, Samples, Start
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log
from maskwright.training import checkpoint_format, memory, metrics, preflight, trainer, verify
from maskwright.training.checkpoint_format import Checkpoint, CheckpointMetadata
from maskwright.training.checkpointer import Checkpointer
from maskwright.training.state import State
from maskwright.training.step import TrainStep
from maskwright.training.task import RunContext
from maskwright.version import __version__

_SET_UP = {"pretrain": pretrain.set_up, "finetune": finetune.set_up}


def run(job: RunRequest, context: RunContext, history: History) -> None:
    world, log = context.world, context.log
    saved = world.broadcast_object(checkpoint_format.newest(job.out, log) if world.is_main else None)
    setup = _set_up(job, saved, context)
    if saved and resume.has_grown(saved, setup.settings):
        saved = world.broadcast_object(
            resume.for_larger_budget(saved, setup.settings, job.out, log) if world.is_main else saved
        )
    elif saved and saved.record.state.finished:
        log.note(f"This run is already finished, at step {saved.step:,}. A larger budget would continue it.")
        concluded = history.end and history.end.state == "finished" and (job.out / "model").exists()
        if world.is_main and not concluded and not job.dry_run:
            log.emit(Resume(saved.step))
            _conclude(job.out, history, log)
        return

    began = time.monotonic()
    state = saved.record.state if saved else State()
    train_step = _build(setup, saved, context)
    checkpointer = Checkpointer(job.out, _record(setup, state), setup.vocabulary, train_step)
    if saved:
        checkpoint_format.restore(saved, checkpointer.tensors())
    if world.is_main:
        preflight.require_disk(job.out, train_step)
    pace = metrics.Meter(context, began, preflight.rehearse(train_step))
    if job.dry_run:
        _announce(job, setup, train_step)
        table = trainer.timetable(state, train_step, pace)
        state.leg = state.leg or table.new_leg()
        pace.announce(table, train_step.micro_batch(table.phase.seq_len))
        return

    if saved or history.steps:
        log.emit(Resume(state.step))
    _announce(job, setup, train_step)
    if world.is_main:
        checkpoint_format.drop_after(job.out, state.step)
        files.write_atomically(job.out / "config.yaml", to_yaml(setup.settings))
    if not saved and setup.settings.from_ and job.command == "pretrain":
        log.stage("scoring the starting model")
        trainer.evaluate(train_step, 0)
    train_step.replicate()
    log.stage("training")
    log.step, log.stops_at_once = state.step, False
    with closing(checkpointer):
        state = trainer.train(state, train_step, checkpointer, pace)
    log.stop_signal, log.stops_at_once = None, True
    if world.is_main:
        with torch.no_grad():
            log.emit(Samples(state.step, setup.task.samples(train_step.model.eval(), context)))
        del train_step, checkpointer  # the export needs room for two copies of the weights
        _conclude(job.out, history, log)


def _set_up(job: RunRequest, saved: Checkpoint | None, context: RunContext) -> RunPlan:
    if saved and bool(saved.record.settings.task) != (job.command == "finetune"):
        raise InputError(
            "output-exists", f"{job.out} holds a run that `{job.command}` did not start.", "Give another --out."
        )
    if not saved and "text" not in job.request:
        raise InputError("missing-input", "No text was named.", "Name a text file, a folder, a glob or a manifest.")
    earlier = (resumed(saved.record.settings, job.request, job.out), saved) if saved else None
    setup = _SET_UP[job.command](job, earlier, context)
    consistency.check(setup.settings)
    require_same(setup.data["fingerprint"], context.world)
    if saved:
        resume.require_same_data(saved, setup.data["fingerprint"], job.out)
    return setup


def _build(setup: RunPlan, saved: Checkpoint | None, context: RunContext) -> TrainStep:
    settings = setup.settings
    memory.require_fit(settings, context.device)
    context.log.stage(f"{'restoring' if saved else 'initialising'} the model on {context.device.name}")
    torch.manual_seed(settings.seed)
    model = Model(settings.model, setup.heads, len(setup.labels))
    if not saved:
        setup.initialise(model)
    return TrainStep(
        model.to(context.device.torch_device), setup.task, settings, context, verify.can_fuse(settings, context)
    )


def _record(setup: RunPlan, state: State) -> CheckpointMetadata:
    return CheckpointMetadata(
        settings=setup.settings,
        state=state,
        data_fingerprint=setup.data["fingerprint"],
        special_ids=setup.vocabulary.ids,
        heads=setup.heads,
        labels=setup.labels,
    )


def _announce(job: RunRequest, setup: RunPlan, train_step: TrainStep) -> None:
    context = train_step.context
    context.log.emit(
        Start(
            command=job.command,
            version=__version__,
            device=context.device.name,
            precision=context.device.precision,
            processes=context.world.size,
            model=_describe(setup.settings),
            parameters=sum(parameter.numel() for parameter in train_step.model.parameters()),
            corpus=setup.data,
            settings=setup.settings.model_dump(),
        )
    )


def _describe(settings: Settings) -> str:
    name = " ".join(filter(None, (settings.recipe or settings.model.family, settings.size)))
    return f"{name} ({units.plural(settings.model.layers, 'layer')} of width {settings.model.width})"


def _conclude(run: Path, history: History, log: Log) -> None:
    log.stage("exporting the model, and checking it in Transformers")
    chosen = checkpoint_format.to_export(run, log)
    if chosen.step != history.step:
        log.note(f"Exporting step {chosen.step:,}, which had the best held-out loss.")
    export.write(chosen, run / "model", directory.summary(history, chosen.step))
    log.emit(End("finished", history.step))
    directory.write_report(run, history)
