"""`pretrain`: from text to a Transformers model."""

from collections.abc import Sequence

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import Paths, path_list, settings_among
from maskwright.config.request import Overrides, gather
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.launch import launch
from maskwright.storage.buckets.outputs import destination
from maskwright.storage.files import StrPath


def pretrain(
    text: Paths | InMemory,
    out: StrPath,
    *,
    recipe: str | None = None,
    size: str | None = None,
    from_: StrPath | None = None,
    steps: int | str | None = None,
    tokens: int | str | None = None,
    epochs: float | None = None,
    time: str | float | None = None,
    valid: StrPath | InMemory | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    processes: int | None = None,
    save_every: int | str | None = None,
    stall_timeout: str | float | None = None,
    tokenizer: StrPath | None = None,
    vocab_size: int | str | None = None,
    lowercase: bool | None = None,
    text_column: str | None = None,
    documents: str | None = None,
    sentences: str | None = None,
    encoding: str | None = None,
    file_format: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    quotes: bool | None = None,
    language: str | None = None,
    dedup: bool | None = None,
    add_words: StrPath | int | None = None,
    max_unknown: float | None = None,
    workers: int | None = None,
    tracker: str | Sequence[str] | None = None,
    config: StrPath | None = None,
    set: Overrides | None = None,
    dry_run: bool = False,
) -> Trained:
    """Pretrain an encoder on text or a prepared corpus, and leave it in `out/model`. Repeating the call resumes it.

    `set` takes any other setting, as `{"model.dropout": 0.1}` or `["model.dropout=0.1"]`.
    """
    flags = settings_among(locals(), "out", "config", "set", "dry_run")
    run, address = destination(out)
    with as_files(text, valid, run, keep=not dry_run) as (text, valid):
        given = gather(flags | {"text": path_list(text) or None, "valid": valid}, config, set)
        return launch(RunRequest("pretrain", given, run, dry_run, address=address))
