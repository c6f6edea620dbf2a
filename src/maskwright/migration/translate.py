"""Translates the original trainers' command lines into Maskwright's. `flags.yaml` holds each tool's table."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

from maskwright.config.request import read_mapping
from maskwright.errors import InputError, closest

_SCRIPT = re.compile(r".*\.(py|sh)")
_INTERPRETER = re.compile(r"(.*/)?(python[\d.]*|bash|sh|torchrun)")


@dataclass
class Translation:
    """An old command's settings, and the new command as it is built from them.

    `old` includes the old tool's defaults; `options` are keyed `--flag` or `setting.name`.
    """

    old: dict[str, str]
    # Processes that the old launcher started.
    processes: int = 1
    text: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def number(self, flag: str) -> float:
        """Return an old flag's value as a number."""
        try:
            return float(self.old[flag])
        except ValueError:
            message = f"{flag} is {self.old[flag]!r}, which is not a number."
            raise InputError("bad-setting", message, "Write out any shell variable.") from None

    def is_on(self, flag: str) -> bool:
        """Return whether an old boolean flag is true."""
        return self.old.get(flag, "").lower() in ("true", "1", "on", "yes")


def translate(
    words: Sequence[str], rules: dict[str, Callable[[Translation], None]]
) -> tuple[list[list[str]], list[str]]:
    """Return the new commands, each as a list of words, and notes on the translation.

    `rules` hold, by tool, what a table cannot say.
    """
    words = shlex.split(words[0]) if len(words) == 1 else words
    words = [word for word in words if not re.fullmatch(r"[ \\\n]+", word)]  # pasted line breaks; '' is a value
    launcher, script, arguments = _split_at_script(words)
    tables = read_mapping(Path(__file__).with_name("flags.yaml"))
    given, positional = _parse(arguments)
    name = _tool(script, given, tables)
    table = tables[name]
    names = table.get("positional", [])
    given |= dict(zip(names, positional, strict=False))
    defaults = {flag: str(value) for flag, value in table.get("defaults", {}).items()}
    result = Translation(defaults | given)
    prefix = _launcher(launcher, result)
    result.options |= {key: str(value) for key, value in table.get("always", {}).items()}
    result.notes += [
        f"{word} is not an argument that this tool knows, and was not translated." for word in positional[len(names) :]
    ]
    _apply(table, given, result)
    rules[name](result)
    options = [word for key, value in result.options.items() for word in _option(key, value)]
    command = [*prefix, "maskwright", table.get("command", "pretrain"), *result.text, *options]
    return [command], result.notes


def _split_at_script(words: Sequence[str]) -> tuple[Sequence[str], str, Sequence[str]]:
    """Return the words before the script, its file name (empty if there is none), and the words after it."""
    for index, word in enumerate(words):
        if _SCRIPT.fullmatch(word) and "=" not in word:
            return words[:index], PurePath(word).name, words[index + 1 :]
    return words, "", []


def _parse(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the flags and the positional arguments.

    Reads both `--name=value` and `--name value`; a flag alone is true, and `--nodo_x` or `--nouse_x` is false.
    """
    flags: dict[str, str] = {}
    positional: list[str] = []
    flag = ""
    awaits_value = False
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            flag, equals, value = word.lstrip("-").partition("=")
            awaits_value = False
            if flag.startswith(("nodo_", "nouse_")):
                flag = flag.removeprefix("no")
                flags[flag] = "false"
            elif equals:
                flags[flag] = value
            else:
                flags[flag] = "true"
                awaits_value = True
        elif awaits_value:
            flags[flag] = word
            awaits_value = False
        elif flag in ("input_file", "input_files"):  # the shell has expanded a glob
            flags[flag] += f",{word}"
        else:
            positional.append(word)
    return flags, positional


def _tool(script: str, given: dict[str, str], tables: dict[str, Any]) -> str:
    """Return the name of the tool with this script; of several, the one that knows most of the given flags."""
    matching = [name for name, table in tables.items() if re.fullmatch(table["script"], script)]
    if not matching:
        examples = sorted({table["example"] for table in tables.values()})
        message = f"{script or 'This'} is not a command that Maskwright can translate."
        raise InputError("unknown-tool", message, f"Give the whole command, with its script: {', '.join(examples)}.")
    return max(matching, key=lambda name: sum(flag in _known(tables[name]) for flag in given))


def _known(table: dict[str, Any]) -> list[str]:
    """Return every flag that a tool's table mentions."""
    dropped = [flag for flags in table.get("unneeded", {}).values() for flag in flags]
    return [*table.get("flags", {}), *table.get("computed", []), *table.get("positional", []), *dropped]


def _apply(table: dict[str, Any], given: dict[str, str], result: Translation) -> None:
    """Translate the flags that the table maps directly, and note those that are unneeded or unknown."""
    for flag, key in table.get("flags", {}).items():
        if result.old.get(flag):
            result.options[key] = result.old[flag]
    for reason, flags in table.get("unneeded", {}).items():
        if present := [f"--{flag}" if flag.islower() else flag for flag in flags if flag in given]:
            result.notes.append(f"{', '.join(present)}: {reason}")
    known = _known(table)
    for flag in given:
        if flag not in known:
            note = f"--{flag} is unknown, and was not translated."
            if guess := closest(flag, known):
                note += f" Did you mean {guess}?"
            result.notes.append(note)


def _launcher(words: Sequence[str], result: Translation) -> list[str]:
    """Return the launcher's words that stay in front of the new command, and record its number of processes.

    SLURM and MPI stay. torch's own launchers go, since Maskwright starts one process per GPU itself.
    """
    line = " ".join(words)

    def count(flags: str) -> int:
        found = re.search(rf"(?:^| )(?:{flags})[= ]?(\d+)", line)
        return int(found[1]) if found else 0

    tasks = count("--ntasks|-np|-n") or max(1, count("--nodes|-N")) * max(1, count("--ntasks-per-node"))
    nodes = max(1, count("--nnodes"))
    per_node = count("--nproc[_-]per[_-]node")
    result.processes = max(tasks, nodes) * max(1, per_node)
    if nodes > 1:
        result.notes.append(f"The old job had {nodes} nodes: start this as the manual's page on clusters shows.")
    elif per_node:
        result.notes.append("The torch launcher is not needed on one machine: every GPU is used.")
    kept = list(takewhile(lambda word: not _INTERPRETER.fullmatch(word), words))
    return ["env", *kept] if kept and "=" in kept[0] else kept


def _option(key: str, value: str) -> list[str]:
    """Return the command-line words for one option."""
    if not key.startswith("--"):
        return ["--set", f"{key}={value}"]
    if key == "--lowercase":
        return [key if value.lower() in ("true", "1") else "--no-lowercase"]
    return [key, value]
