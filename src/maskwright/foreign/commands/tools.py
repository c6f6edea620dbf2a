"""The old tools' tables from `flags.yaml`, and which tool a command is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from maskwright.config.request import read_mapping
from maskwright.errors import InputError

# Under another name or none, a tool must know this share of the flags; under its own, half. Both are guesses.
_SHARE_IF_RENAMED = 0.75
_SHARE_IF_NAMED = 0.5
_FLAG = re.compile(r"--?[A-Za-z]")
_TRUE = ("true", "1", "on", "yes")
_FALSE = ("false", "0", "off", "no")


@dataclass(frozen=True)
class Tool:
    """One table of `flags.yaml`, which describes the fields."""

    name: str
    script: str
    example: str
    command: str = "pretrain"
    text: str = ""
    notes: list[str] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    abbreviates: bool = False
    always: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    switches: list[str] = field(default_factory=list)
    positional: list[str] = field(default_factory=list)
    flags: dict[str, str] = field(default_factory=dict)
    values: dict[str, dict[str, str]] = field(default_factory=dict)
    computed: list[str] = field(default_factory=list)
    unneeded: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def known(self) -> list[str]:
        """Every flag that the table mentions."""
        dropped = [flag for flags in self.unneeded.values() for flag in flags]
        return list(filter(None, [self.text, *self.flags, *self.computed, *self.positional, *self.aliases, *dropped]))

    def full_name(self, typed: str) -> str | None:
        """Return the flag that was meant, which argparse lets one cut short; None if the tool has none such."""
        name = typed.lstrip("-").replace("-", "_")
        if name not in self.known:
            longer = {self.aliases.get(flag, flag) for flag in self.known if flag.startswith(name)}
            return longer.pop() if self.abbreviates and len(longer) == 1 else None
        return self.aliases.get(name, name)


class Invocation(NamedTuple):
    """A command, cut at its program. `program` is a file name, and is empty if only flags were given."""

    launcher: Sequence[str]
    program: str
    arguments: Sequence[str]


@dataclass
class Arguments:
    """A tool's arguments by their full names, how each was typed, and the words that belong to none."""

    values: dict[str, str] = field(default_factory=dict)
    typed: dict[str, str] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    stray: list[str] = field(default_factory=list)


@cache
def all_tools() -> list[Tool]:
    tables: dict[str, dict[str, Any]] = {}
    for name, table in read_mapping(Path(__file__).with_name("flags.yaml")).items():
        tables[name] = _merged(tables[table.pop("extends")], table) if "extends" in table else table
    return [Tool(name, **table) for name, table in tables.items() if "script" in table]


def _merged(base: Any, more: Any) -> Any:
    if isinstance(base, dict):
        return base | {key: _merged(base.get(key), value) for key, value in more.items()}
    return base + more if isinstance(base, list) else more


def is_true(value: str) -> bool:
    return value.lower() in _TRUE


def split(words: Sequence[str]) -> Invocation | None:
    """Find the program: the first that some tool has, which may follow a wrapper, or else the first script."""
    if words and _FLAG.match(words[0]):
        return Invocation([], "", words)
    programs = {}
    for index, word in enumerate(words):
        name = PureWindowsPath(word).name
        if index and words[index - 1] == "-m" and not word.startswith("torch."):
            programs[index] = word.rpartition(".")[2] + ".py"
        elif "=" not in word and (name.endswith((".py", ".sh")) or name.startswith("fairseq-")):
            programs[index] = name
    known = [index for index, name in programs.items() if any(re.fullmatch(tool.script, name) for tool in all_tools())]
    at = next(iter(known or programs), None)
    return None if at is None else Invocation(words[:at], programs[at], words[at + 1 :])


def identify(invocation: Invocation) -> Tool:
    """Return the tool that knows most of the flags, if its script's name or its own flags bear that out."""
    flags = list(dict.fromkeys(_flag_and_value(word)[0] for word in invocation.arguments if _FLAG.match(word)))
    names = {tool.name: [name for flag in flags if (name := tool.full_name(flag))] for tool in all_tools()}
    named = [tool for tool in all_tools() if re.fullmatch(tool.script, invocation.program)]

    def fits(tool: Tool) -> bool:
        share = len(names[tool.name]) / len(flags) if flags else 1
        is_marked = not set(tool.marks).isdisjoint(names[tool.name])
        if tool in named:
            # Countless programs have this name.
            return share >= _SHARE_IF_NAMED and (is_marked or invocation.program != "train.py")
        return share >= _SHARE_IF_RENAMED and (is_marked or not invocation.program)

    if fitting := [tool for tool in all_tools() if fits(tool)]:
        return max(fitting, key=lambda tool: (tool in named, len(names[tool.name])))
    if not named:
        raise unknown_tool(f"{invocation.program or 'This'} is not a command that Maskwright can translate.")
    counts = [f"{len(flags) - len(names[tool.name])} of {len(flags)} flags are not {tool.name}'s" for tool in named]
    foreign = [flag for flag in flags if not any(tool.full_name(flag) for tool in named)]
    evidence = f"{'; '.join(counts)} ({', '.join(foreign[:8])})" if foreign else "its flags do not show whose it is"
    raise unknown_tool(f"This {invocation.program} is not one that Maskwright knows: {evidence}.")


def unknown_tool(message: str) -> InputError:
    examples = sorted({tool.example for tool in all_tools()})
    return InputError("unknown-tool", message, f"Give the whole command of one of these: {', '.join(examples)}.")


def parse(words: Sequence[str], tool: Tool) -> Arguments:
    """Read `--name=value`, `--name value`, a flag alone as true, and positional arguments."""
    arguments = Arguments()
    positional = []
    name = None
    awaits_value = False
    for word in words:
        if _FLAG.match(word):
            flag, value = _flag_and_value(word)
            name = tool.full_name(flag)
            awaits_value = value is None
            if name:
                arguments.values[name] = "true" if value is None else value
                arguments.typed[name] = flag
            else:
                arguments.unknown.append(flag)
        elif awaits_value and (name not in tool.switches or word.lower() in (*_TRUE, *_FALSE)):
            awaits_value = False
            if name:
                arguments.values[name] = word
        elif name and name == tool.text:  # the shell has expanded a glob
            arguments.values[name] += f",{word}"
        else:
            awaits_value = False
            positional.append(word)
    for name, word in zip(tool.positional, positional, strict=False):
        arguments.values[name], arguments.typed[name] = word, name
    arguments.stray = positional[len(tool.positional) :]
    return arguments


def _flag_and_value(word: str) -> tuple[str, str | None]:
    """Split a flag from its value. TensorFlow's `--nodo_train` means `--do_train=false`."""
    flag, equals, value = word.partition("=")
    if flag.startswith(("--nodo_", "--nouse_")):
        return flag.replace("--no", "--", 1), "false"
    return flag, value if equals else None
