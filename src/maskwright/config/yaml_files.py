"""Reads YAML and JSON settings, within limits that no real file comes near."""

import contextlib
import json
import re
from collections import Counter
from dataclasses import dataclass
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
    return parse_yaml(data, str(path))


def _without_repeats(place: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError("bad-yaml", f"{name!r} is given twice in {place}.", "Keep one of them.")
    return content


def parse_yaml(text: str | bytes, place: str) -> Any:
    """Parse one document. Errors name `place`."""
    with contextlib.suppress(yaml.YAMLError):  # which the loader will meet too, unless the text is JSON
        _check_limits(text, place)
    with contextlib.suppress(ValueError, RecursionError):  # JSON is not quite YAML: it allows tabs, and 1e-12
        return json.loads(text, object_pairs_hook=partial(_without_repeats, place))
    try:
        return yaml.load(text, _Loader)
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


@dataclass
class _Extent:
    """The size of a value, with its aliases written out."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0


def _check_limits(text: str | bytes, place: str) -> None:
    """Refuse a document that is too deep or too large, before any of it is built."""
    enclosing = [_Extent(values=0)]
    anchored: dict[str | None, _Extent] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(_Extent(event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent | yaml.NodeEvent):
            item = _Extent()
            if isinstance(event, yaml.CollectionEndEvent):
                item = enclosing.pop()
                anchored[item.anchor] = item
            elif isinstance(event, yaml.AliasEvent):
                if any(event.anchor == each.anchor for each in enclosing):
                    raise _too_large(place, f"has the alias *{event.anchor} inside its own value")
                item = anchored.get(event.anchor, item)
            enclosing[-1].values += item.values
            enclosing[-1].depth = max(enclosing[-1].depth, item.depth + 1)
        if max(len(enclosing), enclosing[-1].depth) > 1 + MAX_NESTING:  # the first is the document itself
            raise _too_large(place, f"nests deeper than {MAX_NESTING} levels")
        if enclosing[-1].values > MAX_VALUES:
            raise _too_large(place, f"holds more than {MAX_VALUES:,} values, with its aliases written out")


def _too_large(place: str, problem: str) -> InputError:
    return InputError(
        "bad-yaml", f"{place} {problem}.", "Check that it is the right file, and write its values plainly."
    )
