"""The folder of an export: which files in it are ours, whether they are intact, and how new ones take their place."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from maskwright.errors import InputError
from maskwright.storage import files, ownership
from maskwright.storage.ownership import Ledger

CARD = "README.md"
PHRASE_HEAD = "phrase_head.safetensors"
_REQUIRED = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
ONNX = "model.onnx"
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
_MODEL_FILES = (*_REQUIRED, PHRASE_HEAD)
# People put such files of their own beside ours, which are in the way only of an export that has them too.
_ONNX_FILES = (ONNX, f"{ONNX}.data")
_SENTENCE_FILES = (MODULES, POOLING, TRANSFORMER_CONFIG, SENTENCE_CONFIG)
# The whole of a card that release 0.1 wrote.
_UNMARKED_CARD = re.compile(
    r"---\nlibrary_name: transformers\n(pipeline_tag: \S+\n)?tags: \[maskwright]\n---\n\n"
    r"# \w+, \d+ layers of width \d+\n\nTrained with Maskwright .*\.\n\n(.* Held-out loss .*\.\n\n)?"
    r"(```python\nfrom transformers import pipeline\n\npipeline\(.*\)\n```|Use it with .* in Transformers\.)\n"
    r"(\nIt has language embeddings .*\n\n```python\n(.*\n){3}```\n)?(\n`phrase_head.safetensors` .* reads\.\n)?"
)


def require_replaceable(folder: Path, *, in_run: bool, with_onnx: bool = False) -> None:
    """Refuse a folder where an export cannot be written, or would overwrite what is not ours.

    In its own run's folder an edited card is no obstacle: it is kept, and still describes the same run.
    """
    files.require_writable(folder)
    ledger = _ledger(folder)
    names = [*_MODEL_FILES, *(_ONNX_FILES if with_onnx else ())]
    if in_run:
        ledger.require_own(names)
    elif ledger.read() is not None or _has_our_card(folder):
        ledger.require_own([*names, CARD])
    else:
        ownership.require_absent(folder, [path.name for path in files.entries(folder, without=[ownership.LOCK])])


def is_complete(folder: Path) -> bool:
    """Say whether a run's export is all there. Raises an error if one of its files is damaged."""
    ledger = _ledger(folder)
    for name in ledger.foreign(_MODEL_FILES):
        # People edit the JSON files by hand, but not the weights.
        if name.endswith(".safetensors") or not _opens(folder / name):
            message = f"{folder / name} is not what was exported: it is damaged, or has been replaced."
            fix = "Delete it or move it away, and repeat the command: it is rebuilt from the checkpoint."
            raise InputError("damaged-export", message, fix)
    listed = ledger.read() or {}
    was_interrupted = any(len(checksums) > 1 for checksums in listed.values())
    return not was_interrupted and all((folder / name).exists() for name in {*_REQUIRED, *listed} - {CARD})


def has_edited_card(folder: Path) -> bool:
    return bool(_ledger(folder).foreign([CARD]))


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty draft. Once the block succeeds its files replace ours in the folder, and all others stay."""
    if not folder.exists():
        with files.building(folder) as draft, replacing(draft) as inner_draft:
            yield inner_draft
        return
    with files.scratch_folder(folder / ".export.partial") as draft:
        yield draft
        ledger = _ledger(folder)
        drafts = {path.relative_to(draft).as_posix(): path for path in sorted(draft.rglob("*")) if path.is_file()}
        ledger.require_own({*drafts} - {CARD})
        if has_edited_card(folder):
            del drafts[CARD]
        for path in drafts.values():
            files.sync(path)
        ledger.mark([*_MODEL_FILES, CARD])
        ledger.install(drafts)
        for name in {PHRASE_HEAD, *_ONNX_FILES, *_SENTENCE_FILES} - {*drafts}:
            ledger.remove(name)


def exported_files(folder: Path) -> list[str]:
    return list(_ledger(folder).read() or {})


def _ledger(folder: Path) -> Ledger:
    return Ledger(folder, "export", _looks_like_ours)


def _looks_like_ours(path: Path) -> bool:
    if path.name == CARD:
        return bool(_UNMARKED_CARD.fullmatch(path.read_text(encoding="utf-8", errors="replace")))
    is_in_run = (path.parent.parent / "checkpoints").is_dir()
    return (is_in_run or _has_our_card(path.parent)) and _opens(path)


def _has_our_card(folder: Path) -> bool:
    return (folder / CARD).is_file() and b"tags: [maskwright]" in (folder / CARD).read_bytes()


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            return isinstance(json.loads(path.read_bytes()), dict)
        with safetensors.safe_open(path, "np"):
            return True
    except (OSError, ValueError, RecursionError, safetensors.SafetensorError):
        return False
