"""`finetune`: from a pretrained encoder and labelled examples to a task's model."""

from dataclasses import replace
from typing import Any

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import keywords_of, one_path
from maskwright.config.request import Overrides, gather
from maskwright.errors import InputError
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.directory import check_destinations
from maskwright.run.launch import launch
from maskwright.storage.buckets.outputs import destination
from maskwright.storage.files import StrPath


@keywords_of("finetune")
def finetune(
    model: StrPath,
    train: StrPath | InMemory,
    valid: StrPath | InMemory | None = None,
    out: StrPath | None = None,
    *,
    compare_random: bool = False,
    config: StrPath | None = None,
    set: Overrides | None = None,
    dry_run: bool = False,
    plan_for: str | None = None,
    **settings: Any,
) -> Trained:
    """Fine-tune a model and score it beside the trivial baseline. Repeating the call resumes it.

    Without `valid`, a share of `train` is held out. `out` is required.
    `compare_random` also trains the same model from random weights, in `out/random-weights`.
    """
    if out is None:
        raise InputError("bad-usage", "The run has no folder.", "Name one, as out=.")
    run, address = destination(out)
    dry_run = dry_run or plan_for is not None
    with as_files(train, valid, run, keep=not dry_run) as (train, valid):
        inputs = {"from": model, "text": [one_path(train)], "valid": valid and one_path(valid)}
        given = gather(settings | inputs, config, set)
        return _finetune(
            RunRequest("finetune", given, run, dry_run, address=address, plan_for=plan_for), compare_random
        )


def _finetune(request: RunRequest, compare_random: bool) -> Trained:
    folder, address = destination(request.destination.name_of("random-weights"))
    control = replace(request, given=request.given | {"random_weights": True}, out=folder, address=address)
    if compare_random:
        check_destinations(control.out)
    result = launch(request)
    if not compare_random or request.dry_run:
        return result
    return replace(result, random_weights_metrics=launch(control).metrics)
