"""Reads YAML and JSON settings, within limits that no real file comes near."""

import contextlib
import json
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from maskwright import units
from maskwright.errors import InputError, first_line

MAX_BYTES = 16_000_000
MAX_NESTING = 100
# Counted with every alias written out.
MAX_VALUES = 1_000_000
# YAML 1.1 reads the language `no` as false, `010` as 8 and `1:30` as 90. As text, the schema converts them rightly.
_KEPT_AS_TEXT = re.compile(r"yes|no|on|off|0[\d_]+|\d[\d_]*:[\d:.]+|\d{4}-\d\d-\d\d", re.IGNORECASE)
_FALSE_SPACE = re.compile(r" *\t|[^#]*\xa0")


class _Loader(yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):  # type: ignore[misc]
    def resolve(self, kind: type, value: str, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and _KEPT_AS_TEXT.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuse a repeated key, of which PyYAML would keep only the last."""
        seen = set()
        for key, _ in [] if hasattr(node, "is_flat") else node.value:  # keys that `<<` has merged in may repeat
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        vars(node)["is_flat"] = True
        super().flatten_mapping(node)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError("missing-input", f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_BYTES:
        raise _too_large(str(path), f"is larger than {units.size(MAX_BYTES)}")
    with contextlib.suppress(ValueError, RecursionError):  # JSON is not quite YAML: it allows tabs, and 1e-12
        return _within_limits(json.loads(data, object_pairs_hook=partial(_without_repeats, path)), str(path))
    return parse_yaml(data, str(path))


def _without_repeats(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError("bad-yaml", f"{name!r} is given twice in {path}.", "Keep one of them.")
    return content


def parse_yaml(text: str | bytes, place: str) -> Any:
    """Parse one YAML document. Errors name `place`."""
    try:
        _check_expansion(text, place)
        return _within_limits(yaml.load(text, _Loader), place)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{place}, line {mark.line + 1}" if mark else place
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError("bad-yaml", f"{where} is not valid YAML: {cause}.", _fix(text, mark)) from None


def _fix(text: str | bytes, mark: yaml.Mark | None) -> str:
    """Show the line at fault, or else what an editor does not show."""
    lines = (text if isinstance(text, str) else text.decode(errors="replace")).splitlines()
    for number, line in enumerate(lines[: mark.line + 1] if mark else [], 1):
        if _FALSE_SPACE.match(line):
            return f"Put plain spaces for the tab or no-break space in line {number}: {line[:80]!r}."
    return f"Mend {lines[mark.line][:80]!r}." if mark and mark.line < len(lines) else "Mend it; save it as UTF-8."


def _check_expansion(text: str | bytes, place: str) -> None:
    """Refuse a document that is too deep or too large, before the loader builds any of it."""
    values = 0
    sizes: dict[str | None, int] = {}
    # For each open list or mapping: its anchor, and the number of values before it.
    enclosing: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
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
