"""Matches the labels of a validation or test file with a model's, which may spell or number them otherwise."""

import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from maskwright.data.readers.annotated import Annotated
from maskwright.data.readers.input_file import ClassName
from maskwright.data.readers.labels import folded, in_order
from maskwright.data.readers.tables import Labelled
from maskwright.data.readers.tag_schemes import has_kind, kind_of
from maskwright.errors import InputError, nearest
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log

# The model's label for each of the file's, also as in "0=ham,1=spam".
LabelMap = str | Mapping[Any, str] | None
# How public data sets number these labels: GLUE, SNLI and XNLI; RTE and QNLI; SST-2; TweetEval; CoNLL-2003.
# Models often differ.
_USUAL_ORDERS = (
    ["entailment", "neutral", "contradiction"],
    ["entailment", "not entailment"],
    ["negative", "positive"],
    ["negative", "neutral", "positive"],
    ["o", "b-per", "i-per", "b-org", "i-org", "b-loc", "i-loc", "b-misc", "i-misc"],
)
# How public test files mark rows without a label. In a larger share of the rows, -1 may well be a class. A guess.
_NO_LABEL = {"-", "-1"}
_MOST_UNLABELLED = 0.2
# A test file is expected to have the first and the last of so many classes. A guess.
_FEW_LABELS = 10
_SHOWN = 10


class Renamed(NamedTuple):
    items: list[Any]
    # The model's label for each of the file's numbers, where that was only assumed.
    guessed: dict[str, str]


def as_spelt_in(labels: list[str], items: list[Any], log: Log) -> list[Any]:
    """Return the items with their labels spelt as these are."""
    if not _have_classes(items, labels):
        return items
    return _renamed(items, _by_spelling(_found(items), _classes(items, labels)), log)


def for_model(labels: list[str], items: list[Any], label_map: LabelMap, is_published: bool, log: Log) -> Renamed:
    """Return the items with a model's labels: as `label_map` says, else by spelling, else by number if that is safe."""
    if not _have_classes(items, labels):
        if label_map:
            raise InputError("bad-setting", "--label-map cannot apply: the model has no classes.", "Drop it.")
        return Renamed(items, {})
    found = _found(items)
    classes = _classes(items, labels)
    # A file's numbers may stand for whole tags, unless they are those of spans.
    is_of_spans = isinstance(items[0], Annotated) and not items[0].tags
    targets = classes if is_of_spans else [*classes, *labels]
    names = _by_spelling(found, classes) | _stated(label_map or {}, found, list(dict.fromkeys(targets)))
    marks = _NO_LABEL - names.keys()
    kept = [item for item in items if isinstance(item, Annotated) or item.label not in marks]
    if 0 < len(items) - len(kept) <= _MOST_UNLABELLED * len(items):
        message = f"{len(items) - len(kept):,} of {len(items):,} rows have - or -1 for no label, and are left out."
        log.emit(Finding("odd-examples", "warning", message, "If that is a class, name it with --label-map."))
        items, found = kept, _found(kept)
    by_number = {} if names or is_of_spans else _by_number(found, labels, is_published)
    names |= by_number
    if unknown := [label for label in found if label not in names]:
        place = next(item.place for item in items if unknown[0] in item.all_labels)
        message = f"{place} has the label {unknown[0]!r}, which is none of the model's: {', '.join(classes[:20])}."
        pairs = shlex.quote(",".join(f"{label}=NAME" for label in unknown[:_SHOWN]))
        fix = f"Correct it, or say which label of the model each stands for: --label-map={pairs}."
        raise InputError("unknown-label", message, fix)
    return Renamed(_renamed(items, names, log), by_number)


def misnumbered(labels: list[str]) -> InputError:
    """Return the error for a guess that the model's answers have shown to be wrong."""
    message = f"The answers show that the file does not number its labels as the model does ({', '.join(labels[:20])})."
    return InputError("unknown-label", message, "Say what each number means, as in --label-map 0=NAME,1=NAME.")


def _have_classes(items: list[Any], labels: list[str]) -> bool:
    return isinstance(items[0], Labelled | Annotated) and len(labels) > 1


def _classes(items: list[Any], labels: list[str]) -> list[str]:
    """Return what a file's labels are matched with: for a tagger its kinds of entity, in any scheme."""
    return list(dict.fromkeys(map(kind_of, labels))) if isinstance(items[0], Annotated) else labels


def _found(items: list[Any]) -> list[str]:
    found = {label: label for item in items for label in item.all_labels}
    return [found[label] for label in in_order({*found})]


def _by_spelling(found: list[str], labels: list[str]) -> dict[str, str]:
    spelt = {folded(label): label for label in labels} | {label: label for label in labels}
    return {label: name for label in found if (name := spelt.get(label) or spelt.get(folded(label)))}


def _stated(label_map: str | Mapping[Any, str], found: list[str], labels: list[str]) -> dict[str, str]:
    pairs = [pair.partition("=")[::2] for pair in label_map.split(",")] if isinstance(label_map, str) else label_map
    stated = {str(theirs).strip(): str(ours).strip() for theirs, ours in dict(pairs).items()}
    stated |= {kind_of(theirs): kind_of(ours) for theirs, ours in stated.items() if _are_tags(theirs, ours, labels)}
    spelt = _by_spelling(list(stated.values()), labels)
    for theirs, ours in stated.items():
        if ours not in spelt:
            message = f"--label-map gives {ours!r} for {theirs!r}, but the model has {', '.join(labels[:20])}."
            raise InputError("bad-setting", message, nearest(ours, labels) if ours else "Write FILE=MODEL,FILE=MODEL.")
    return {label: spelt[stated[theirs]] for label, theirs in _by_spelling(found, list(stated)).items()}


def _are_tags(theirs: str, ours: str, labels: list[str]) -> bool:
    """Say whether an entry such as B-person=B-PER renames a kind of entity."""
    return has_kind(theirs) and has_kind(ours) and kind_of(ours) in labels


def _by_number(found: list[str], labels: list[str], is_published: bool) -> dict[str, str]:
    """Return the model's label for each of the file's numbers, or nothing if they may well be numbered otherwise."""
    are_unnamed = labels == [f"LABEL_{number}" for number in range(len(labels))]
    numbers = {str(number): number for number in range(len(labels))}
    if are_unnamed:
        numbers |= {label: label.number for label in found if isinstance(label, ClassName)}
    places = [numbers.get(label, len(labels)) for label in found]
    # A file with 0 and 1 is of another task than a model with three classes.
    fits = max(places, default=0) < len(labels) and (len(labels) > _FEW_LABELS or {0, len(labels) - 1} <= {*places})
    usual = _usual_order(labels)
    # Our own models mostly have their labels in alphabetical order, which is no file's numbering.
    is_safe = labels == usual if usual else is_published
    return {label: labels[place] for label, place in zip(found, places, strict=True)} if fits and is_safe else {}


def _usual_order(labels: list[str]) -> list[str] | None:
    spelt = {folded(label): label for label in labels}
    return next(([spelt[name] for name in order] for order in _USUAL_ORDERS if {*order} == spelt.keys()), None)


def _renamed(items: list[Any], names: dict[str, str], log: Log) -> list[Any]:
    changed = {label: name for label, name in names.items() if label != name}
    if not changed:
        return items
    listed = ", ".join(f"{label!r} as {name!r}" for label, name in list(changed.items())[:_SHOWN])
    more = ", and so on" if len(changed) > _SHOWN else ""
    log.note(f"The file's labels are read as the model's: {listed}{more}.")
    return [item.renamed(changed) for item in items]
