"""Adopts what earlier releases left. Nothing else knows an output by its content.

The names and patterns here are what those releases wrote, so they do not follow the rest of the code.
"""

import re
from contextlib import suppress
from pathlib import Path

from maskwright.storage import files
from maskwright.telemetry import jsonl
from maskwright.telemetry.history import History

_MODEL = ("config.json", "model.safetensors", "phrase_head.safetensors", "tokenizer.json", "tokenizer_config.json")
_WHOLE_CARD = re.compile(
    r"---\nlibrary_name: transformers\n(pipeline_tag: \S+\n)?tags: \[maskwright]\n---\n\n"
    r"# \w+, \d+ layers of width \d+\n\nTrained with Maskwright .*\.\n\n(.* Held-out loss .*\.\n\n)?"
    r"(```python\nfrom transformers import pipeline\n\npipeline\(.*\)\n```|Use it with .* in Transformers\.)\n"
    r"(\nIt has language embeddings .*\n\n```python\n(.*\n){3}```\n)?(\n`phrase_head.safetensors` .* reads\.\n)?"
)
_CORPUS_FILE = re.compile(r"tokenizer\.json|(train|valid)\.(tokens|sentences|documents|counts\.npy)")
# A shard or a cached tokenizer, finished or not.
_SHARD = re.compile(r"\.?[0-9a-f]{32}(\.npz|\.gz)?(\.\d+\.partial)?")


def unmarked_files(folder: Path, kind: str) -> list[str] | None:
    """Return the files to list in the marker of a folder that has none, or None if we did not write the folder."""
    recognise = {"run": _of_run, "export": _of_export, "report": _of_report}.get(kind)
    return recognise(folder) if recognise else None


def _of_run(folder: Path) -> list[str] | None:
    import yaml  # slow to import

    if not jsonl.is_ours(folder / jsonl.NAME):
        return [] if _has_checkpoints(folder) else None
    start = jsonl.read_history(folder / jsonl.NAME, History()).start
    logged = yaml.safe_dump(start.settings, sort_keys=False, allow_unicode=True) if start else None
    return ["config.yaml"] if _text(folder / "config.yaml") == logged else []


def _of_export(folder: Path) -> list[str] | None:
    card = _text(folder / "README.md")
    if not ("tags: [maskwright]" in card or (folder.name == "model" and _has_checkpoints(folder.parent))):
        return None
    intact = [name for name in _MODEL if files.opens(folder / name)]
    return [*intact, "README.md"] if _WHOLE_CARD.fullmatch(card) else intact


def _of_report(folder: Path) -> list[str] | None:
    page = _text(folder / "report.html")
    return ["report.html"] if ": Maskwright report</title>" in page and page.endswith("</html>") else None


def adopt_shards(folder: Path, draft: Path) -> None:
    """Move the shards of a killed build from their own folder to the draft, so that they are used again."""
    shards = [path for path in (folder / ".shards").glob("*") if _SHARD.fullmatch(path.name)]
    # Without a draft, they were merged in place, and the index came last.
    was_merging = (folder / "train.tokens").exists() and not (draft.exists() or (folder / "corpus.json").exists())
    with suppress(OSError):  # the corpus may be read-only, and `.shards` may hold others' files
        if was_merging and any(path.suffix == ".npz" for path in shards):
            files.remove(path for path in files.entries(folder) if _CORPUS_FILE.fullmatch(path.name))
        for path in shards:
            draft.mkdir(exist_ok=True)
            path.replace(draft / path.name)
        (folder / ".shards").rmdir()


def _has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*/state.json"))


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
