"""`pretrain`: from text to a Transformers model."""

from typing import Any

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import Paths, keywords_of, path_list
from maskwright.config.request import Overrides, gather
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.launch import launch
from maskwright.storage.buckets.outputs import destination
from maskwright.storage.files import StrPath


@keywords_of("pretrain")
def pretrain(
    text: Paths | InMemory,
    out: StrPath,
    *,
    valid: StrPath | InMemory | None = None,
    config: StrPath | None = None,
    set: Overrides | None = None,
    dry_run: bool = False,
    plan_for: str | None = None,
    **settings: Any,
) -> Trained:
    """Pretrain an encoder on text or a prepared corpus, and leave it in `out/model`. Repeating the call resumes it.

    `set` takes any other setting, as `{"model.dropout": 0.1}` or `["model.dropout=0.1"]`. `plan_for`, such as
    `"8xh100"`, makes it a dry run for those GPUs.
    """
    run, address = destination(out)
    dry_run = dry_run or plan_for is not None
    with as_files(text, valid, run, keep=not dry_run) as (text, valid):
        given = gather(settings | {"text": path_list(text) or None, "valid": valid}, config, set)
        return launch(RunRequest("pretrain", given, run, dry_run, address=address, plan_for=plan_for))
