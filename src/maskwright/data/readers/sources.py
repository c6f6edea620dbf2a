"""Expands the TEXT arguments (files, folders, globs, manifests) into the files to read."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from maskwright import units
from maskwright.config.yaml_files import read_yaml
from maskwright.data.readers import brat, hub
from maskwright.data.readers.input_file import Split, choose_splits, saved_splits
from maskwright.data.readers.open import COMPRESSED, head_bytes
from maskwright.errors import InputError, closest, nearest
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage.buckets import inputs, remote
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success", "_metadata", "_common_metadata"}
NOT_TEXT = {
    *(".bin", ".bmp", ".db", ".doc", ".epub", ".exe", ".gif", ".jpeg", ".jpg", ".mp3", ".mp4", ".npy", ".odt"),
    *(".pkl", ".png", ".pptx", ".pyc", ".safetensors", ".sqlite", ".tar", ".wav", ".xls", ".xlsx", ".zip"),
}
# What is saved along with web pages.
_PAGE_ASSETS = {".css", ".js", ".map", ".svg", ".ico", ".webp", ".woff", ".woff2", ".ttf", ".eot", ".download"}
_MANIFEST_KEYS = ("path", "language", "weight", "aligned", "aligned_language", "text_column")
_MANIFEST_EXAMPLE = "Write `sources:` and under it lines like `- {path: en.txt, language: en, weight: 1}`."
_Expand = Callable[[str, Path], list[Path]]


@dataclass(frozen=True)
class Group:
    """Text that is sampled as one: a language, or a pair of aligned ones, at one weight."""

    language: str | None = None
    aligned_language: str | None = None
    weight: float = 1.0

    @property
    def stored_key(self) -> str:
        """The string that stands for this group in a corpus's stamp, origin and shard names."""
        # A stored format: if it changes, every existing corpus counts as made from other text.
        return f"Group(language={self.language!r}, aligned_language={self.aligned_language!r}, weight={self.weight!r})"


@dataclass(frozen=True)
class Source:
    """A file to read. `aligned` is the file that holds its translation, line by line."""

    path: Path
    group: Group
    aligned: Path | None = None
    text_column: str | None = None


def find_sources(
    arguments: Sequence[str],
    language: str | None,
    log: Log,
    split: Split | None = "train",
    world: ProcessGroup | None = None,
) -> list[Source]:
    """Return the files that the arguments name, each once, with those of a group together.

    A saved `DatasetDict` gives only its part for this split, or with None all of its parts; with None, the Hub's
    data sets give nothing. All ranks of `world` must make the call.
    """
    expand = partial(_expand, log=log, split=split, world=world or ProcessGroup())
    sources: list[Source] = []
    for argument in arguments:
        argument = inputs.fetch(argument, log)
        path = Path(argument).expanduser()
        if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
            sources += _from_manifest(path, language, expand)
        else:
            sources += [Source(file, Group(language)) for file in expand(argument, Path())]
    first_mentions: dict[Source, Source] = {}
    for source in sources:
        first_mentions.setdefault(replace(source, path=source.path.resolve()), source)
    groups = list(dict.fromkeys(source.group for source in sources))
    return sorted(first_mentions.values(), key=lambda source: groups.index(source.group))


def stamps(sources: Sequence[Source]) -> list[Any]:
    """Return each file's path, size, time and options: enough to tell, without reading it, that it has not changed."""
    return [
        [str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns, source.group.stored_key, source.text_column]
        for source in sources
        for path in filter(None, (source.path, source.aligned))
    ]


def _expand(argument: str, base: Path, log: Log, split: Split | None, world: ProcessGroup) -> list[Path]:
    """Return the text files that a file name, a folder or a glob stands for, relative to `base`."""
    if argument.startswith(hub.PREFIX):
        return hub.download(argument, split, log, world) if split else []
    if not remote.is_address(argument) and (address := inputs.address_of(base)):  # a manifest's, in a bucket
        scheme, _, folder = address.partition("://")
        argument = f"{scheme}://{posixpath.normpath(posixpath.join(folder, argument))}"
    argument = inputs.fetch(argument, log)
    if re.match(r"[a-zA-Z][\w+.-]+://", argument):
        message = f"{argument} is a URL, but only local files, s3://, gs:// and {hub.PREFIX} can be read."
        raise InputError("missing-input", message, "Copy it to this machine.")
    path = base / Path(argument).expanduser()
    if path.is_file():
        return [path]
    if path.exists() and not path.is_dir():
        message = f"{path} is a pipe or a device, and the text is read twice."
        raise InputError("bad-input", message, "Save it to a file.")
    pattern = str(Path(argument).expanduser())
    names = [pattern] if path.exists() else sorted(glob.glob(pattern, root_dir=base, recursive=True))  # noqa: PTH207
    if not names:
        siblings = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        guess = closest(path.name, siblings)
        fix = f"Did you mean {guess}?" if guess else "Name a text file, a folder, a glob or a manifest."
        raise InputError("missing-input", f"{path} does not exist, and matches no file.", fix)
    files = [file for name in names for file in _walk(base / name, set(), split, log)]
    if brat.is_among(files):
        files = [file for file in files if file.suffix.lower() not in brat.SUFFIXES] or files
    others = {file for file in files if file.suffix.lower() in NOT_TEXT}
    if len(others) == len(files):  # beside text, a workbook is more likely to be about it
        others = {file for file in others if file.suffix.lower() != ".xlsx"}
    if any(file.suffix.lower() in (".html", ".htm") for file in files):
        others |= {file for file in files if file.suffix.lower() in _PAGE_ASSETS}
    if others:
        message = f"Left out what is not text in {path}: {units.plural(len(others), 'file')}, such as {min(others)}."
        log.emit(Finding("skipped-input", "warning", message, "Convert them to text; a workbook can be named itself."))
    if len(others) == len(files):
        raise InputError("empty-input", f"{path} holds no text files.", "Name a folder or a glob that does.")
    return [file for file in files if file not in others]


def files_under(folder: Path) -> list[Path]:
    return list(_walk(folder, set(), None, Log()))


def _walk(path: Path, visited: set[Path], split: Split | None, log: Log) -> Iterator[Path]:
    """Yield the files under a path in order, without hidden files, clutter, or runs and corpora in subfolders."""
    if not path.is_dir():
        yield path
        return
    names = sorted(os.listdir(path))  # noqa: PTH208
    is_subfolder = bool(visited)
    if path.resolve() in visited or (is_subfolder and _is_our_output(path, names)):
        return
    visited.add(path.resolve())
    if "dataset_info.json" in names or "dataset_dict.json" in names:
        # A saved `datasets` folder: its JSON files are bookkeeping, and its caches repeat the data.
        names = [name for name in names if not name.endswith(".json") and not name.startswith("cache-")]
    if split and (saved := saved_splits(path)):
        names = sorted(choose_splits(saved, split, path))
        if left_out := [name for name in saved if name not in names]:
            log.note(f"Of the splits in {path}, reading {', '.join(names)} and leaving out {', '.join(left_out)}.")
    for name in names:
        if not name.startswith((".", "~$")) and name.lower() not in _CLUTTER:
            yield from _walk(path / name, visited, split, log)


def _is_our_output(folder: Path, names: list[str]) -> bool:
    """Say whether a folder is a run, an export or a corpus."""
    if any(name in names for name in (".maskwright-run", ".maskwright-export", ".corpus.partial")):
        return True
    is_corpus = (folder / "corpus.json").is_file() and b'"maskwright_corpus"' in head_bytes(folder / "corpus.json", 64)
    return is_corpus or jsonl.is_ours(folder / jsonl.NAME)


def _from_manifest(manifest: Path, language: str | None, expand: _Expand) -> Iterator[Source]:
    """Yield the sources that a YAML manifest lists. Its paths are relative to its own folder."""
    content = read_yaml(manifest)
    entries = content.get("sources") if isinstance(content, dict) else content
    if not isinstance(entries, list) or not any(entries):
        raise InputError("bad-manifest", f"{manifest} lists no sources.", _MANIFEST_EXAMPLE)
    if isinstance(content, dict) and (stray := [key for key in _MANIFEST_KEYS if content.get(key) is not None]):
        raise InputError("bad-manifest", f"{manifest} has {stray[0]!r} outside any source.", _MANIFEST_EXAMPLE)
    for number, given in enumerate(entries, 1):
        if given is None:
            continue
        place = f"{manifest}, source {number}"
        entry = _checked_entry(given, place)
        files = expand(str(entry["path"]), manifest.parent)
        group = Group(str(entry.get("language") or language or "") or None, weight=entry["weight"])
        if entry.get("aligned"):
            yield from _aligned(entry, files, group, manifest.parent, place, expand)
        else:
            column = str(entry.get("text_column") or "")  # YAML reads the name of a numbered column as a number
            yield from (Source(file, group, text_column=column or None) for file in files)


def _checked_entry(given: Any, place: str) -> dict[str, Any]:
    """Return a manifest's entry as a mapping that has a path, a valid weight and no unknown keys."""
    entry = given if isinstance(given, dict) else {"path": given if isinstance(given, str) else None}
    for key in entry:
        if key not in _MANIFEST_KEYS:
            raise InputError("bad-manifest", f"{place} has an unknown key {key!r}.", nearest(str(key), _MANIFEST_KEYS))
    if not entry.get("path"):
        raise InputError("bad-manifest", f"{place} has no path.", _MANIFEST_EXAMPLE)
    weight = entry.get("weight")
    with suppress(TypeError, ValueError):  # to YAML, 1e3 is text
        if 0 < (number := 1.0 if weight is None else float(weight)) < 1e9:
            return entry | {"weight": number}
    raise InputError("bad-manifest", f"{place} has the weight {weight!r}.", "Give a positive number.")


def _aligned(
    entry: dict[str, Any], files: list[Path], group: Group, base: Path, place: str, expand: _Expand
) -> list[Source]:
    """Pair each of an entry's files with the file that holds its translation."""
    other = entry["aligned"]
    if not isinstance(other, dict):
        other = {"path": other, "language": entry.get("aligned_language")}
    partners = expand(str(other.get("path")), base)
    if not (files and partners):  # on the Hub, and not asked for
        return []
    if len(partners) != len(files):
        message = f"{place} pairs {units.plural(len(files), 'file')} with {len(partners)}."
        raise InputError("misaligned", message, "Give each file exactly one aligned file.")
    language = group.language or _suffix_language(files[0])
    aligned_language = str(other.get("language") or _suffix_language(partners[0]))
    if not language or not aligned_language:
        raise InputError("bad-manifest", f"{place} does not name both languages.", "Add language and aligned_language.")
    pair = Group(language, aligned_language, group.weight)
    return [Source(file, pair, partner) for file, partner in zip(files, partners, strict=True)]


def _suffix_language(path: Path) -> str:
    """Return the two-letter language code in a name such as train.de or train.de.gz, if there is one."""
    return next((suffix[1:] for suffix in reversed(path.suffixes) if len(suffix) == 3 and suffix not in COMPRESSED), "")
