"""Findings about a fine-tuning run's examples: what the model cannot read, cannot learn, or would be flattered by."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from maskwright import units
from maskwright.health.corpus import UNKNOWN_RATE
from maskwright.tasks.base import Task
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.holdout import Overlap
from maskwright.telemetry.events import Finding, Severity

# All of these are guesses. From this share of the examples on, a finding is a warning.
_NOTABLE_SHARE = 0.05
# With this share of copies, or of copies and near ones, the validation score says little about new text.
_LEAKED_COPIES = 0.25
_LEAKED_NEAR = 0.75
# A label is rare with fewer examples than the first; or than the second, if the commonest has so many times more.
_FEWEST_EXAMPLES = 5
_FEW_EXAMPLES = 20
_RARE_RATIO = 10
_LISTED_LABELS = 8


def unknown_tokens(task: Task, data: Dataset) -> Iterator[Finding]:
    ids = data.rows.columns["ids"].values
    unknown = int((ids == task.vocabulary.ids["unk"]).sum())
    rate = unknown / max(1, unknown + int((~task.vocabulary.is_special[ids]).sum()))
    if rate > UNKNOWN_RATE:
        message = f"The model's tokenizer makes {rate:.1%} of the tokens unknown, so the model cannot read those words."
        fix = "Start from a model that knows this script, such as FacebookAI/xlm-roberta-base, or pretrain one."
        yield Finding("unknown-tokens", "warning" if rate > _NOTABLE_SHARE else "info", message, fix)


def truncated(task: Task, *datasets: Dataset) -> Iterator[Finding]:
    cut = sum(data.truncated for data in datasets)
    total = sum(len(data.row_counts) for data in datasets)
    if not cut:
        return
    seq_len = task.settings.seq_len
    most = task.settings.model.max_positions or seq_len
    message = f"{cut:,} of {total:,} examples are cut at {seq_len:,} tokens, and the model never sees their ends."
    fix = f"If the ends matter, raise --seq-len: the model takes {most:,}."
    if seq_len >= most:
        fix = "If the ends matter, split the texts, or start from a model with a longer context, such as ModernBERT."
    if task.head == "span":  # its passages go on in further rows
        message = f"{cut:,} of {total:,} questions are cut short."
        fix = "Check that the questions and the passages are not swapped."
    yield Finding("truncated", "warning" if cut > _NOTABLE_SHARE * total else "info", message, fix)


def rare_labels(counts: Mapping[str, int]) -> Iterator[Finding]:
    enough = np.clip(max(counts.values(), default=0) / _RARE_RATIO, _FEWEST_EXAMPLES, _FEW_EXAMPLES)
    rare = sorted((label for label in counts if counts[label] < enough), key=lambda label: (counts[label], label))
    if rare:
        listed = ", ".join(f"{label[:60]!r} ({counts[label]})" for label in rare[:_LISTED_LABELS])
        more = f" and {len(rare) - _LISTED_LABELS:,} more" if len(rare) > _LISTED_LABELS else ""
        message = f"Too few examples to learn or to score well, for {units.plural(len(rare), 'label')}: {listed}{more}."
        yield Finding("rare-labels", "warning", message, "Add examples of those labels, or merge them with others.")


def overlap(found: Overlap, total: int, path: Path, *, is_held_out: bool) -> Iterator[Finding]:
    count = found.copies + found.near
    if not count:
        return
    first = f", the first on line {found.first_line:,}" if found.first_line else ""
    message = (
        f"{count:,} of {total:,} validation examples in {path.name} overlap the training examples{first}: "
        f"{found.copies:,} are copies, and {found.near:,} are near copies or share a text. They flatter the score."
    )
    fix = "Remove them from one of the files; or drop --valid, and a share without any is held out."
    if is_held_out:
        fix = "The examples are too alike to be divided. For a true score, give different ones with --valid."
    if found.copies >= _LEAKED_COPIES * total or (count >= _LEAKED_NEAR * total and not is_held_out):
        yield Finding("leaked-validation", "warning", message, fix)
    else:
        severity: Severity = "warning" if count > _NOTABLE_SHARE * total else "info"
        yield Finding("duplicates", severity, message, fix, subject="validation")
