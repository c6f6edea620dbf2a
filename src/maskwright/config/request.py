"""A request is what the user asked for: a flat dictionary of dotted keys, holding nothing that was left out."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from maskwright.config.architecture import is_model_config, model_settings
from maskwright.config.catalogue import SETTINGS, flag
from maskwright.config.fields import TOKENIZER_KINDS
from maskwright.config.schema import BUDGET, Phase, ResolvedSettings, Settings
from maskwright.config.upgrade import upgraded
from maskwright.config.yaml_files import parse_yaml, read_yaml
from maskwright.errors import InputError, nearest
from maskwright.storage.files import StrPath

Request = dict[str, Any]
Overrides = Mapping[str, Any] | Iterable[str]
SIZE_KEYS = ("model.layers", "model.width", "model.heads", "model.ffn_width")
_DATA = ("text", "valid", "unlabelled")
_S = TypeVar("_S", bound=Settings)


def gather(flags: Mapping[str, Any], config: StrPath | None = None, overrides: Overrides | None = None) -> Request:
    """Merge and validate what the user gave. Flags win over `--set`, which wins over the config file."""
    in_file = _read_config(Path(config)) if config else {}
    typed = _overrides(overrides or {})
    typed |= {key.rstrip("_"): _plain(value) for key, value in flags.items() if value is not None}
    if typed.get("size") not in (None, in_file.get("size")):
        in_file = {key: value for key, value in in_file.items() if key not in SIZE_KEYS}
    in_file = _checked(in_file, f" in {config}")
    typed = _checked(typed, "")
    request = {key: value for key, value in overlay(in_file, typed).items() if value not in (None, [])}
    validated = as_request(make_settings(request))
    return {key: validated[key] for key in request}


def _read_config(path: Path) -> Request:
    content = read_mapping(path)
    if is_model_config(content):
        content = {"model": model_settings(content)}
    values = flatten(content, place=f" in {path}")
    if isinstance(values.get("text"), str):
        values["text"] = [values["text"]]
    return upgraded(values)


def _checked(given: Request, place: str) -> Request:
    """Return settings whose keys all exist, without the sections that have nothing under them."""
    sections = {key.rpartition(".")[0] for key in SETTINGS}
    values = {key: value for key, value in given.items() if key not in sections or value not in (None, "", [])}
    for key in values:
        if key not in SETTINGS:
            raise InputError("unknown-setting", f"There is no setting {key!r}{place}.", nearest(key, SETTINGS))
    budgets = [key for key in BUDGET if values.get(key) is not None]
    if len(budgets) > 1:
        raise InputError("bad-setting", f"Both {' and '.join(budgets)} set the budget{place}.", "Keep one of them.")
    return {key: _in_lower_case(key, value) for key, value in values.items()}


def _in_lower_case(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_in_lower_case(key, item) for item in value]
    if not isinstance(value, str):
        return value
    is_kind = key == "tokenizer" and value.lower() in TOKENIZER_KINDS and not Path(value).exists()
    return value.lower() if SETTINGS[key].choices or is_kind else value


def overlay(*layers: Mapping[str, Any]) -> Request:
    """Merge layers of settings. Later ones win, and a budget of one kind replaces a budget of any other."""
    merged: Request = {}
    for layer in layers:
        if any(layer.get(key) is not None for key in BUDGET):
            merged = {key: value for key, value in merged.items() if key not in BUDGET}
        merged |= layer
    return merged


def make_settings(*layers: Mapping[str, Any]) -> Settings:
    """Return the settings that these layers state, with the rest left at its default or open."""
    return _validate(Settings, overlay(*layers))


def resolved(settings: Settings, choices: Mapping[str, Any]) -> ResolvedSettings:
    """Return the settings with these choices made, which must leave nothing open that training needs."""
    return _validate(ResolvedSettings, overlay(as_request(settings), choices))


def _validate(kind: type[_S], values: Request) -> _S:
    try:
        return kind.model_validate(unflatten(values))
    except ValidationError as error:
        raise _explain(error) from None


def as_request(settings: Settings) -> Request:
    return flatten(settings.model_dump())


def resumed(stored: ResolvedSettings, request: Request, folder: str) -> ResolvedSettings:
    """Return a stored run's identity and budget, under this request's budget and execution settings.

    The data's names may differ: it is compared by content, later.
    """
    before = {key: value for key, value in as_request(stored).items() if SETTINGS[key].use.on_resume != "free"}
    changes = [
        f"{flag(key)} was {'not set' if before[key] is None else before[key]} and is now {value}"
        for key, value in request.items()
        if SETTINGS[key].use.on_resume == "fixed" and key not in _DATA and value != before[key]
    ]
    if changes:
        raise InputError(
            "changed-setting",
            f"{folder} holds a run with other settings: {'; '.join(changes)}.",
            "Restore them to resume, or give another --out to start a new run.",
        )
    return _validate(ResolvedSettings, overlay(before, request))


def flatten(nested: Mapping[str, Any], prefix: str = "", place: str = "") -> Request:
    flat: Request = {}
    for key, value in nested.items():
        values = flatten(value, f"{prefix}{key}.", place) if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        if repeated := flat.keys() & values.keys():
            message = f"{min(repeated)!r} is given twice{place}: with a dot, and inside its section."
            raise InputError("bad-setting", message, "Keep one of them.")
        flat |= values
    return flat


def unflatten(values: Request) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        group, _, name = key.rpartition(".")
        parent = nested.setdefault(group, {}) if group else nested
        parent[name] = value
    return nested


def read_mapping(path: Path) -> dict[str, Any]:
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise InputError("bad-yaml", f"{path} does not hold settings.", "Write one `name: value` a line.")
    return content


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(), sort_keys=False, allow_unicode=True)


def _overrides(overrides: Overrides) -> Request:
    if isinstance(overrides, Mapping):
        return {key: _plain(value) for key, value in flatten(overrides).items()}
    parsed: Request = {}
    for item in [overrides] if isinstance(overrides, str) else overrides:
        parsed |= _parse_override(item)
    return parsed


def _parse_override(item: str) -> Request:
    unreadable = InputError("bad-setting", f"Cannot read --set {item[:200]}.", "Write it as --set KEY=VALUE.")
    key, equals, text = item.partition("=")
    if not equals:
        raise unreadable
    try:
        # Scalars stay text for the schema to convert: YAML would read the language `no` as false.
        value = parse_yaml(text, "--set") if text.startswith(("[", "{")) or text == "null" else text
    except InputError:
        raise unreadable from None
    return flatten({key.strip().replace("-", "_"): value})


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _explain(error: ValidationError) -> InputError:
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return InputError("unknown-setting", f"There is no setting {key!r}.", nearest(key, Phase.model_fields))
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return InputError("bad-setting", f"{flag(key)} cannot be {problem['input']!r}: {cause}.", "Correct that value.")
