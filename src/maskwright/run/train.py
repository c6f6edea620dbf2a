"""One rank's part in a training command: plan, build the trainer, fit, and export."""

import gc
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from maskwright import units
from maskwright.config.request import to_yaml
from maskwright.config.schema import Settings
from maskwright.health.verdict import assess
from maskwright.hf import model_card, stock
from maskwright.hf.export import export_model
from maskwright.hf.load import from_checkpoint
from maskwright.planning.plan import RunPlan
from maskwright.planning.planner import make_plan
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run import dry_run, student
from maskwright.run.directory import INT8, RunDirectory, outcome_at
from maskwright.runtime.context import RunContext
from maskwright.storage import checkpoint_format, export_folder
from maskwright.storage.checkpoint_format import Checkpoint, CheckpointMetadata
from maskwright.storage.output_folder import OutputFolder
from maskwright.storage.train_state import TrainState
from maskwright.telemetry.events import End, Resume, Start
from maskwright.telemetry.log import Log
from maskwright.training import memory
from maskwright.training.checkpointer import Checkpointer
from maskwright.training.trainer import Trainer
from maskwright.version import __version__


def train(request: RunRequest, context: RunContext, directory: RunDirectory) -> Trained:
    """Start or resume the run, and train it to its end. Only rank 0's result is complete."""
    world = context.world
    log = context.log
    checkpoint = world.broadcast_object(checkpoint_format.newest(request.out, log) if world.is_main else None)
    newest_step = checkpoint.step if checkpoint else None
    # A student's shape comes from timings, which no forecast has.
    has_forecast = request.dry_run and not checkpoint and request.command != "distill"
    if has_forecast and (hopeless := dry_run.if_too_long(request, context)):
        return hopeless
    if world.is_main and request.command == "distill":
        export_folder.require_replaceable(request.out / INT8, in_run=True, with_onnx=True, with_int8=True)
    plan = make_plan(request, checkpoint, context)
    if checkpoint and _budget_has_grown(checkpoint, plan.settings):
        if world.is_main:
            checkpoint = _for_larger_budget(checkpoint, plan.settings, request.out, log)
        checkpoint = world.broadcast_object(checkpoint)
    elif checkpoint and checkpoint.state.finished:
        log.note(f"This run is already finished, at step {checkpoint.step:,}. A larger budget would continue it.")
        if world.is_main and not request.dry_run:
            _complete(plan, directory, checkpoint.step, context)
            directory.has_started = True
        directory.history.end = directory.history.end or End("finished", checkpoint.step)
        return _result(request, directory)

    if world.is_main:
        export_folder.require_replaceable(request.out / "model", in_run=True)
    if plan.references and world.is_main and not request.dry_run and not (checkpoint and directory.history.references):
        context.stage("fitting TF-IDF, to compare with")
        for reference in plan.references():
            log.emit(reference)
    world.barrier()
    trainer = _build_trainer(request, plan, checkpoint, context)
    if request.dry_run:
        _log_start(request, plan, trainer)
        trainer.log_plan()
        return _result(request, directory)

    _fit(request, plan, trainer, directory, newest_step)
    if world.is_main:
        last_step = trainer.state.step
        # The export needs room for two copies of the weights.
        del trainer
        gc.collect()
        _export(plan, directory, last_step, context)
    return _result(request, directory)


def _budget_has_grown(checkpoint: Checkpoint, settings: Settings) -> bool:
    budget = settings.budget
    earlier = checkpoint.metadata.settings.budget
    if budget.unit == earlier.unit:
        return budget.amount > earlier.amount
    return bool(budget.amount > getattr(checkpoint.state.spent, budget.unit))


def _for_larger_budget(checkpoint: Checkpoint, settings: Settings, run: Path, log: Log) -> Checkpoint:
    """Return the checkpoint to go on from.

    `wsd` goes back to before its decay, at the full learning rate. A schedule that has decayed otherwise gets a new
    segment, with a new warm-up.
    """
    state = checkpoint.state
    shape = settings.schedule.shape
    at_full_lr = shape == "wsd" and not state.finished and state.decay_step is None
    folders = checkpoint_format.folders(run)
    if state.decay_step in folders and (earlier := checkpoint_format.load_verified(folders[state.decay_step], log)):
        log.note(f"The budget has grown, so training goes on from step {earlier.step:,}, before the decay began.")
        checkpoint = earlier
        at_full_lr = True

    state = checkpoint.state.model_copy()
    state.decay_step = None
    state.evals_since_best = 0
    if at_full_lr or shape in ("constant", "inverse-sqrt"):
        state.finished = False
    else:
        state.segment = None
    return checkpoint.with_state(state)


def _build_trainer(request: RunRequest, plan: RunPlan, checkpoint: Checkpoint | None, context: RunContext) -> Trainer:
    began = time.monotonic() - plan.seconds_spent
    settings = plan.settings
    sharded = memory.should_shard(plan.objective, context)
    memory.require_fit(type(plan.objective), settings, context.device, shards=context.world.size if sharded else 1)
    if sharded:
        context.log.note(f"The weights and the optimizer's state are sharded over {context.world.size} ranks.")
    context.stage(f"{'restoring' if checkpoint else 'initialising'} the model on {context.device.name}")
    torch.manual_seed(settings.seed)
    model = plan.objective.build_model(stock.model_class(settings.model))
    if plan.init_weights:
        plan.init_weights(model)
    metadata = CheckpointMetadata(
        settings=settings,
        state=TrainState(),
        data_fingerprint=plan.audit["fingerprint"],
        train_fingerprint=plan.audit.get("train_fingerprint"),
        special_ids=plan.vocabulary.ids,
        heads=list(model.heads),
        labels=list(plan.objective.labels),
        held_out=plan.held_out,
        longest_input=plan.longest_input,
        provenance=checkpoint.metadata.provenance if checkpoint else plan.provenance,
        activation=plan.rival.source.activation if plan.rival else None,
    )
    checkpointer = Checkpointer(request.out, metadata, plan.vocabulary, context)
    trainer = Trainer(model, plan.objective, checkpointer, context, sharded)
    trainer.prepare(checkpoint, began)
    return trainer


def _fit(
    request: RunRequest, plan: RunPlan, trainer: Trainer, directory: RunDirectory, newest_step: int | None
) -> None:
    """`newest_step` is that of the newest checkpoint that could be read, if the run is resumed."""
    context = trainer.context
    is_resumed = newest_step is not None
    if is_resumed or directory.had_steps:
        context.log.emit(Resume(trainer.state.step))
    directory.has_started = True
    _log_start(request, plan, trainer)
    if context.world.is_main:
        checkpoint_format.remove_after(request.out, trainer.state.step, passed_over_after=newest_step or 0)
        directory.write_config(to_yaml(plan.settings))
    if not is_resumed and plan.settings.from_:
        context.stage("scoring the starting model")
        trainer.evaluate()
    trainer.fit()


def _log_start(request: RunRequest, plan: RunPlan, trainer: Trainer) -> None:
    settings = plan.settings
    context = trainer.context
    kind = settings.model.model_type if settings.from_ else settings.recipe or settings.model.family
    name = " ".join(filter(None, (kind, settings.size)))
    context.log.emit(
        Start(
            command=request.command,
            version=__version__,
            device=context.device.name,
            precision=context.device.precision,
            processes=context.world.size,
            model=f"{name} ({units.plural(settings.model.layers, 'layer')} of width {settings.model.width})",
            parameters=sum(parameter.numel() for parameter in trainer.model.parameters()),
            corpus=plan.audit,
            settings=settings.model_dump(),
            base_model=model_card.published_part(trainer.checkpointer.metadata.provenance).base_model,
        )
    )


def _complete(plan: RunPlan, directory: RunDirectory, last_step: int, context: RunContext) -> None:
    """Write whatever a finished run lacks of its export and its report."""
    is_exported = export_folder.is_complete(directory.path / "model") and directory.was_finished
    if not is_exported or (plan.rival and student.lacks_int8(directory)):
        export_folder.require_replaceable(directory.path / "model", in_run=True)
        directory.log.emit(Resume(last_step))
        _export(plan, directory, last_step, context)
    elif not (directory.path / "report.html").exists():
        directory.write_report()


def _export(plan: RunPlan, directory: RunDirectory, last_step: int, context: RunContext) -> None:
    """Export the finished run's model, and close its log with the report."""
    log = directory.log
    checkpoint = checkpoint_format.to_export(directory.path, log)
    history = directory.history
    if history.exported and history.exported.step != checkpoint.step:  # the best checkpoint is damaged
        log.emit(replace(history.evals[-1], best_step=checkpoint.step))
    directory.claim_model()
    source = from_checkpoint(checkpoint, str(checkpoint.folder))
    outcome = partial(outcome_at, history, checkpoint.step)
    if plan.rival:
        student.compare(source, plan.rival, directory, outcome, context)
    log.stage("exporting the model, and checking it in Transformers")
    export_model(source, directory.path / "model", outcome(), context.stop)
    if OutputFolder(directory.path / "model", "export").foreign([export_folder.CARD]):
        log.note("The model card has been edited, so it is kept as it is.")
    log.emit(End("finished", last_step))
    directory.close_trackers()
    directory.write_report()


def _result(request: RunRequest, directory: RunDirectory) -> Trained:
    """Return what the run's history holds, also of earlier commands, with the health checks' verdict."""
    history = directory.history
    status = assess(history)
    plan = history.plan
    validation = history.exported
    return Trained(
        state="planned" if request.dry_run else "finished",
        out=str(request.destination),
        model=None if request.dry_run else request.destination.name_of("model"),
        step=status.step,
        health=status.health,
        verdict=status.verdict,
        loss=status.loss,
        baseline=status.baseline,
        starting_loss=history.starting_loss,
        findings=status.findings,
        plan={name: value for name, value in asdict(plan).items() if name != "time"} if plan else {},
        metrics=validation.metrics if validation else {},
        baselines=validation.trivial_metrics if validation else {},
        references=history.reference_metrics,
        exported_step=validation.step if validation else None,
        tradeoff=history.tradeoff,
        int8=request.destination.name_of(INT8) if (request.out / INT8 / export_folder.ONNX_INT8).exists() else None,
    )
