"""Dry runs that end with a forecast: for GPUs that are not here, and for a run that is too long to try."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from maskwright.planning import hardware
from maskwright.planning.forecast import Forecast, command, forecast
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.runtime.context import RunContext
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage import checkpoint_format
from maskwright.telemetry.events import Event, Stage
from maskwright.telemetry.log import Log


def plan_elsewhere(request: RunRequest, gpus: str, context: RunContext) -> Trained:
    checkpoint = checkpoint_format.newest(request.out, context.log)
    planned = forecast(request, checkpoint, hardware.named(gpus, request.settings), context)
    result = _result(request, planned, context.log)
    return replace(result, plan=result.plan | {"command": command(request, planned)})


def if_too_long(request: RunRequest, context: RunContext) -> Trained | None:
    """Return the forecast of a new run that is hopeless here, before its text is prepared or its model is built."""
    planned = None
    if context.world.is_main:
        with _only_stages(context.log):  # the real plan repeats all else that this one would say
            planned = forecast(request, None, hardware.here(context), replace(context, world=ProcessGroup()))
    planned = context.world.broadcast_object(planned)
    assert planned
    return _result(request, planned, context.log) if planned.too_long() else None


@contextmanager
def _only_stages(log: Log) -> Iterator[None]:
    listeners = log.listeners

    def pass_on(event: Event) -> None:
        for listener in listeners if isinstance(event, Stage) else ():
            listener(event)

    log.listeners = [pass_on]
    try:
        yield
    finally:
        log.listeners = listeners


def _result(request: RunRequest, planned: Forecast, log: Log) -> Trained:
    findings = planned.findings()
    for finding in findings:
        log.emit(finding)
    return Trained(
        state="planned",
        out=str(request.destination),
        model=None,
        step=0,
        health="unknown",
        verdict="This is a forecast: no model was run.",
        loss=None,
        baseline=None,
        findings=findings,
        plan=planned.as_plan(),
    )
