"""Chooses among a data set's splits, so that its test examples are never trained on."""

import re
from collections.abc import Sequence
from pathlib import Path

from maskwright.data.readers.input_file import Split
from maskwright.errors import InputError

_VALID = re.compile(r"(^|[\W_])(val|valid|validation|dev|eval)([\W_\d]|$)", re.IGNORECASE)
_TEST = re.compile(r"(^|[\W_])(test|holdout)([\W_\d]|$)", re.IGNORECASE)


def are_splits(names: Sequence[str]) -> bool:
    return "train" in map(str.lower, names)


def choose(names: Sequence[str], split: Split, path: Path | str) -> list[str]:
    """Return the splits to read, best first: all that are not held out; or, for validation, one that is."""
    chosen = choose_files(names, split, path)
    return chosen if split == "train" else chosen[:1]


def choose_files(names: Sequence[str], split: Split, path: Path | str) -> list[str]:
    """Choose in the same way among files, several of which may make up one split."""
    if len(names) == 1:
        return list(names)
    valid = [name for name in names if _VALID.search(name)]
    test = [name for name in names if _TEST.search(name)]
    others = sorted({*names} - {*valid, *test}, key=lambda name: (name.lower() != "train", name))
    chosen = others if split == "train" else valid or test
    if not chosen:
        purpose = "training" if split == "train" else "validation"
        message = f"{path} has no split for {purpose}, only {', '.join(names[:20])}."
        raise InputError("bad-input", message, "Name the file or the subfolder to use.")
    return chosen


def of_saved_dataset(folder: Path) -> list[str]:
    """Return the splits of a `DatasetDict` that was saved in this folder, and nothing for any other folder."""
    if not (folder / "dataset_dict.json").is_file():
        return []
    return sorted(path.parent.name for path in folder.glob("*/state.json"))
