"""Reads YAML and JSON settings, within limits that no real file comes near."""

import contextlib
import json
from pathlib import Path
from typing import Any

import yaml

from maskwright import units
from maskwright.errors import InputError, first_line

MAX_BYTES = 16_000_000
MAX_NESTING = 100
# Counted with every alias written out.
MAX_VALUES = 1_000_000
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError("missing-input", f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_BYTES:
        raise _too_large(str(path), f"is larger than {units.size(MAX_BYTES)}")
    with contextlib.suppress(ValueError, RecursionError):  # JSON is not quite YAML: it allows tabs, and 1e-12
        return _within_limits(json.loads(data), str(path))
    return parse_yaml(data, str(path))


def parse_yaml(text: str | bytes, place: str) -> Any:
    """Parse one YAML document. Errors name `place`."""
    try:
        _check_expansion(text, place)
        return _within_limits(yaml.load(text, _LOADER), place)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{place}, line {mark.line + 1}" if mark else place
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError("bad-yaml", f"{where} is not valid YAML: {cause}.", "Mend it; save it as UTF-8.") from None


def _check_expansion(text: str | bytes, place: str) -> None:
    """Refuse a document that is too deep or too large, before the loader builds any of it."""
    values = 0
    sizes: dict[str | None, int] = {}
    # For each open list or mapping: its anchor, and the number of values before it.
    enclosing: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = enclosing.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in enclosing):
                raise _too_large(place, f"has the alias *{event.anchor} inside its own value")
            values += sizes.get(event.anchor, 1)
        else:
            values += 1
        _require_limits(values, len(enclosing), place)


def _within_limits(content: Any, place: str) -> Any:
    """Return parsed content, unless it is too deep or too large."""
    level = [content]
    values = 0
    depth = 0
    while level:
        values += len(level)
        _require_limits(values, depth, place)
        collections = [
            item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)
        ]
        level = [item for collection in collections for item in collection]
        depth += 1
    return content


def _require_limits(values: int, depth: int, place: str) -> None:
    if depth > MAX_NESTING:
        raise _too_large(place, f"nests deeper than {MAX_NESTING} levels")
    if values > MAX_VALUES:
        raise _too_large(place, f"holds more than {MAX_VALUES:,} values, with its aliases written out")


def _too_large(place: str, problem: str) -> InputError:
    return InputError(
        "bad-yaml", f"{place} {problem}.", "Check that it is the right file, and write its values plainly."
    )
