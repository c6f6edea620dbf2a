"""`distill`: from a tuned model and texts to a smaller, faster one."""

from typing import Any

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import Paths, keywords_of, one_path, path_list
from maskwright.config.request import Overrides, gather
from maskwright.errors import InputError
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.launch import launch
from maskwright.storage.buckets.outputs import destination
from maskwright.storage.files import StrPath


@keywords_of("distill")
def distill(
    teacher: StrPath,
    train: StrPath | InMemory,
    valid: StrPath | InMemory | None = None,
    out: StrPath | None = None,
    *,
    unlabelled: Paths | InMemory | None = None,
    config: StrPath | None = None,
    set: Overrides | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Trained:
    """Cut a student from a tuned model, and train it to answer as that does. Repeating the call resumes it.

    Neither `train` nor `valid` needs labels. Without `valid`, a share of `train` is held out. `out` is required.
    """
    if out is None:
        raise InputError("bad-usage", "The run has no folder.", "Name one, as out=.")
    run, address = destination(out)
    with (
        as_files(train, valid, run, keep=not dry_run) as (train, valid),
        as_files(unlabelled, None, run, keep=not dry_run) as (unlabelled, _),
    ):
        inputs = {
            "from": teacher,
            "text": [one_path(train)],
            "valid": valid and one_path(valid),
            "unlabelled": path_list(unlabelled) if unlabelled else None,
        }
        return launch(RunRequest("distill", gather(settings | inputs, config, set), run, dry_run, address=address))
