"""`finetune`: from a pretrained encoder and labelled examples to a task's model."""

from collections.abc import Sequence
from dataclasses import replace

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import one_path, settings_among
from maskwright.config.request import Overrides, gather
from maskwright.errors import InputError
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.directory import check_destinations
from maskwright.run.launch import launch
from maskwright.storage.buckets.outputs import destination
from maskwright.storage.files import StrPath


def finetune(
    model: StrPath,
    train: StrPath | InMemory,
    valid: StrPath | InMemory | None = None,
    out: StrPath | None = None,
    *,
    task: str | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    language: str | None = None,
    valid_language: str | None = None,
    encoding: str | None = None,
    file_format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    quotes: bool | None = None,
    compare_random: bool = False,
    steps: int | str | None = None,
    tokens: int | str | None = None,
    epochs: float | None = None,
    time: str | float | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    processes: int | None = None,
    save_every: int | str | None = None,
    stall_timeout: str | float | None = None,
    tracker: str | Sequence[str] | None = None,
    config: StrPath | None = None,
    set: Overrides | None = None,
    dry_run: bool = False,
) -> Trained:
    """Fine-tune a model and score it beside the trivial baseline. Repeating the call resumes it.

    Without `valid`, a share of `train` is held out. `out` is required.
    `compare_random` also trains the same model from random weights, in `out/random-weights`.
    """
    flags = settings_among(locals(), "model", "train", "out", "compare_random", "config", "set", "dry_run")
    if out is None:
        raise InputError("bad-usage", "The run has no folder.", "Name one, as out=.")
    run, address = destination(out)
    with as_files(train, valid, run, keep=not dry_run) as (train, valid):
        given = gather(
            flags | {"from": model, "text": [one_path(train)], "valid": valid and one_path(valid)}, config, set
        )
        return _finetune(RunRequest("finetune", given, run, dry_run, address=address), compare_random)


def _finetune(request: RunRequest, compare_random: bool) -> Trained:
    folder, address = destination(request.destination.name_of("random-weights"))
    control = replace(request, given=request.given | {"random_weights": True}, out=folder, address=address)
    if compare_random:
        check_destinations(control.out)
    result = launch(request)
    if not compare_random or request.dry_run:
        return result
    return replace(result, random_weights_metrics=launch(control).metrics)
