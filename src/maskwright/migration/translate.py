"""The original trainers' command lines as Maskwright's. `flags.yaml` holds each tool's table."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from maskwright.config.request import read_mapping
from maskwright.errors import InputError, nearest

_SCRIPT = re.compile(r".*\.(py|sh)")


@dataclass
class Translation:
    """`old` is the old tool's settings, its defaults included; `options` are keyed `--flag` or `setting.name`."""

    old: dict[str, str]
    # Processes that the old launcher started.
    processes: int = 1
    text: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def number(self, flag: str) -> float:
        try:
            return float(self.old[flag])
        except ValueError:
            message = f"{flag} is {self.old[flag]!r}, which is not a number."
            raise InputError("bad-setting", message, "Write out any shell variable.") from None

    def is_on(self, flag: str) -> bool:
        return self.old.get(flag, "").lower() in ("true", "1", "on", "yes")


def translate(
    words: Sequence[str], rules: dict[str, Callable[[Translation], None]]
) -> tuple[list[list[str]], list[str]]:
    """`rules` hold, by tool, what a table cannot say."""
    words = shlex.split(words[0]) if len(words) == 1 else words
    words = [word for word in words if not re.fullmatch(r"[ \\\n]+", word)]  # pasted line breaks; '' is a value
    at = next((index for index, word in enumerate(words) if _SCRIPT.fullmatch(word) and "=" not in word), None)
    tables = read_mapping(Path(__file__).with_name("flags.yaml"))
    given, positional = _parse(words[at + 1 :]) if at is not None else ({}, [])
    name = _tool(PurePath(words[at]).name if at is not None else "", given, tables)
    table = tables[name]
    names = table.get("positional", [])
    given |= dict(zip(names, positional, strict=False))
    result = Translation({flag: str(value) for flag, value in table.get("defaults", {}).items()} | given)
    prefix = _launcher(words[:at], result)
    result.options |= {key: str(value) for key, value in table.get("always", {}).items()}
    result.notes += [
        f"{word} is not an argument that this tool knows, and was not translated." for word in positional[len(names) :]
    ]
    _apply(table, given, result)
    rules[name](result)
    options = [word for key, value in result.options.items() for word in _option(key, value)]
    return [[*prefix, "maskwright", table.get("command", "pretrain"), *result.text, *options]], result.notes


def _parse(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Both `--name=value` and `--name value`; a flag alone is true, and `--noname` false."""
    flags: dict[str, str] = {}
    positional: list[str] = []
    waiting = last = None
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            last, equals, value = word.lstrip("-").partition("=")
            if last.startswith(("nodo_", "nouse_")):
                last, equals, value = last[2:], "=", "false"
            flags[last], waiting = value if equals else "true", None if equals else last
        elif waiting:
            flags[waiting], waiting = word, None
        elif last in ("input_file", "input_files"):  # the shell has expanded a glob
            flags[last] += f",{word}"
        else:
            positional.append(word)
    return flags, positional


def _tool(script: str, given: dict[str, str], tables: dict[str, Any]) -> str:
    matching = [name for name, table in tables.items() if re.fullmatch(table["script"], script)]
    if not matching:
        fix = "Give the whole command, with its script: " + ", ".join(
            sorted({table["example"] for table in tables.values()})
        )
        raise InputError(
            "unknown-tool", f"{script or 'This'} is not a command that Maskwright can translate.", f"{fix}."
        )
    return max(matching, key=lambda name: sum(flag in _known(tables[name]) for flag in given))


def _known(table: dict[str, Any]) -> list[str]:
    dropped = [flag for flags in table.get("unneeded", {}).values() for flag in flags]
    return [*table.get("flags", {}), *table.get("computed", []), *table.get("positional", []), *dropped]


def _apply(table: dict[str, Any], given: dict[str, str], result: Translation) -> None:
    for flag, key in table.get("flags", {}).items():
        if result.old.get(flag):
            result.options[key] = result.old[flag]
    for reason, flags in table.get("unneeded", {}).items():
        if present := [f"--{flag}" if flag.islower() else flag for flag in flags if flag in given]:
            result.notes.append(f"{', '.join(present)}: {reason}")
    for flag in (flag for flag in given if flag not in _known(table)):
        guess = nearest(flag, _known(table))
        result.notes.append(f"--{flag} is unknown, and was not translated.{f' {guess}' * guess.startswith('Did')}")


def _launcher(words: Sequence[str], result: Translation) -> list[str]:
    """SLURM and MPI stay in front. torch's own launchers go, since Maskwright starts one process per GPU itself."""
    line = " ".join(words)

    def count(flags: str) -> int:
        found = re.search(rf"(?:^| )(?:{flags})[= ]?(\d+)", line)
        return int(found[1]) if found else 0

    tasks = count("--ntasks|-np|-n") or max(1, count("--nodes|-N")) * max(1, count("--ntasks-per-node"))
    nodes, per_node = max(1, count("--nnodes")), count("--nproc[_-]per[_-]node")
    result.processes = max(tasks, nodes) * max(1, per_node)
    python = next(
        (i for i, word in enumerate(words) if re.fullmatch(r"(.*/)?(python[\d.]*|bash|sh|torchrun)", word)), len(words)
    )
    if nodes > 1:
        result.notes.append(f"The old job had {nodes} nodes: start this as the manual's page on clusters shows.")
    elif per_node:
        result.notes.append("The torch launcher is not needed on one machine: every GPU is used.")
    kept = list(words[:python])
    return ["env", *kept] if kept and "=" in kept[0] else kept


def _option(key: str, value: str) -> list[str]:
    if not key.startswith("--"):
        return ["--set", f"{key}={value}"]
    if key == "--lowercase":
        return [key if value.lower() in ("true", "1") else "--no-lowercase"]
    return [key, value]
