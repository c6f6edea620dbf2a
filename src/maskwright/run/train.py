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
from maskwright.planning.plan import Job, Setup
from maskwright.run import directory, resume
from maskwright.telemetry.events import End, Resume, Samples, Start
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log
from maskwright.training import checkpoint_format, memory, metrics, preflight, trainer, verify
from maskwright.training.checkpoint_format import Record, Saved
from maskwright.training.checkpointer import Keeper
from maskwright.training.state import State
from maskwright.training.step import Updater
from maskwright.training.task import Site
from maskwright.version import __version__

_SET_UP = {"pretrain": pretrain.set_up, "finetune": finetune.set_up}


def run(job: Job, site: Site, history: History) -> None:
    world, log = site.world, site.log
    saved = world.agree(checkpoint_format.newest(job.out, log) if world.leads else None)
    setup = _set_up(job, saved, site)
    if saved and resume.has_grown(saved, setup.settings):
        saved = world.agree(resume.for_larger_budget(saved, setup.settings, job.out, log) if world.leads else saved)
    elif saved and saved.record.state.finished:
        log.note(f"This run is already finished, at step {saved.step:,}. A larger budget would continue it.")
        concluded = history.end and history.end.state == "finished" and (job.out / "model").exists()
        if world.leads and not concluded and not job.dry_run:
            log.emit(Resume(saved.step))
            _conclude(job.out, history, log)
        return

    began = time.monotonic()
    state = saved.record.state if saved else State()
    updater = _build(setup, saved, site)
    keeper = Keeper(job.out, _record(setup, state), setup.vocabulary, updater)
    if saved:
        checkpoint_format.restore(saved, keeper.tensors())
    if world.leads:
        preflight.require_disk(job.out, updater)
    pace = metrics.Meter(site, began, preflight.rehearse(updater))
    if job.dry_run:
        _announce(job, setup, updater)
        table = trainer.timetable(state, updater, pace)
        state.leg = state.leg or table.new_leg()
        pace.announce(table, updater.micro_batch(table.phase.seq_len))
        return

    if saved or history.steps:
        log.emit(Resume(state.step))
    _announce(job, setup, updater)
    if world.leads:
        checkpoint_format.drop_after(job.out, state.step)
        files.write_atomically(job.out / "config.yaml", to_yaml(setup.settings))
    if not saved and setup.settings.from_ and job.command == "pretrain":
        log.stage("scoring the starting model")
        trainer.evaluate(updater, 0)
    updater.replicate()
    log.stage("training")
    log.step, log.stops_at_once = state.step, False
    with closing(keeper):
        state = trainer.train(state, updater, keeper, pace)
    log.stop_signal, log.stops_at_once = None, True
    if world.leads:
        with torch.no_grad():
            log.emit(Samples(state.step, setup.task.samples(updater.model.eval(), site)))
        del updater, keeper  # the export needs room for two copies of the weights
        _conclude(job.out, history, log)


def _set_up(job: Job, saved: Saved | None, site: Site) -> Setup:
    if saved and bool(saved.record.settings.task) != (job.command == "finetune"):
        raise InputError(
            "output-exists", f"{job.out} holds a run that `{job.command}` did not start.", "Give another --out."
        )
    if not saved and "text" not in job.request:
        raise InputError("missing-input", "No text was named.", "Name a text file, a folder, a glob or a manifest.")
    earlier = (resumed(saved.record.settings, job.request, job.out), saved) if saved else None
    setup = _SET_UP[job.command](job, earlier, site)
    consistency.check(setup.settings)
    require_same(setup.data["fingerprint"], site.world)
    if saved:
        resume.require_same_data(saved, setup.data["fingerprint"], job.out)
    return setup


def _build(setup: Setup, saved: Saved | None, site: Site) -> Updater:
    settings = setup.settings
    memory.require_fit(settings, site.device)
    site.log.stage(f"{'restoring' if saved else 'initialising'} the model on {site.device.name}")
    torch.manual_seed(settings.seed)
    model = Model(settings.model, setup.heads, len(setup.labels))
    if not saved:
        setup.initialise(model)
    return Updater(model.to(site.device.where), setup.task, settings, site, verify.can_fuse(settings, site))


def _record(setup: Setup, state: State) -> Record:
    return Record(
        settings=setup.settings,
        state=state,
        data_fingerprint=setup.data["fingerprint"],
        special_ids=setup.vocabulary.ids,
        heads=setup.heads,
        labels=setup.labels,
    )


def _announce(job: Job, setup: Setup, updater: Updater) -> None:
    site = updater.site
    site.log.emit(
        Start(
            command=job.command,
            version=__version__,
            device=site.device.name,
            precision=site.device.precision,
            processes=site.world.size,
            model=_describe(setup.settings),
            parameters=sum(parameter.numel() for parameter in updater.model.parameters()),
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
