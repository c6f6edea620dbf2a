"""Translates other trainers' command lines into Maskwright's."""

import re
from collections.abc import Callable, Iterator, Sequence

from maskwright import extras
from maskwright.data.readers import hub
from maskwright.errors import InputError, closest
from maskwright.foreign.commands import libraries, originals, shell, tools
from maskwright.foreign.commands.tools import Arguments, Invocation, Tool
from maskwright.foreign.commands.translation import Translation, read_launcher
from maskwright.storage.buckets import remote

# For a table in flags.yaml, the part of the translation that takes arithmetic or judgement.
RULES: dict[str, Callable[[Translation], None]] = {
    **dict.fromkeys(("BERT", "ALBERT", "ALBERT-TF2.0"), originals.bert),
    "two-phase BERT": originals.two_phases,
    "XLM": originals.xlm,
    "SentiBERT": originals.sentibert,
    "BERT's data": originals.create_data,
    "Transformers": libraries.transformers,
    "fairseq": libraries.fairseq,
}
_NO_WARMUP = (
    "no-warmup: without a warm-up, this post-norm model is likely to stay at the word-frequency loss (about 7.3). "
    "Change --warmup 0 to --warmup 4000 or more."
)
# These are read from the local disk only.
_LOCAL_OPTIONS = ("--config", "--tokenizer")


def translate(pasted: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Return the new commands, each as a list of words, and notes on the translation."""
    commands = []
    notes = []
    refusals = []
    for words in shell.commands(pasted):
        invocation = tools.split(words)
        if not invocation:
            notes.append(f"`{' '.join(words)}` is no training command, and was left out.")
            continue
        try:
            tool = tools.identify(invocation)
        except InputError as error:
            refusals.append(error)
            notes.append(f"{error.message} It was left out.")
            continue
        result = _translate(invocation, tool, shell.batch_options(pasted))
        options = [word for key, value in result.options.items() for word in _option(key, value)]
        commands.append([*result.launcher.prefix, "maskwright", *result.command, *result.text, *options])
        notes += result.notes
    if not commands:
        raise refusals[0] if refusals else tools.unknown_tool("This is not a command that Maskwright can translate.")
    if variables := dict.fromkeys(shell.UNRESOLVED.findall(" ".join(word for words in commands for word in words))):
        notes.append(f"Write out {', '.join(variables)}: the old command does not give the value.")
    # A note is printed as a shell comment, which a line break would end.
    return commands, [" ".join(note.split()) for note in notes]


def _translate(invocation: Invocation, tool: Tool, batch_options: Sequence[str]) -> Translation:
    arguments = tools.parse(invocation.arguments, tool)
    launcher = read_launcher(invocation.launcher, batch_options)
    defaults = {flag: str(value) for flag, value in tool.defaults.items()}
    given = {flag: value.replace("s3a://", "s3://") for flag, value in arguments.values.items()}  # Hadoop's name
    result = Translation(defaults | given, invocation.program, launcher, [tool.command], notes=list(launcher.notes))
    if not re.fullmatch(tool.script, invocation.program):
        result.notes.append(f"By its flags, this is {tool.name}'s {tool.example}.")
    _apply_table(tool, result)
    if tool.name in RULES:
        RULES[tool.name](result)
    result.text = [name for name in result.text if name]
    if not result.text:
        result.text = ["TEXT"]
        result.notes.append("Replace TEXT with your text: the old command names no input.")
    if result.command == [tool.command]:
        result.options.setdefault("--out", "run" if tool.command == "pretrain" else "corpus")
        result.notes += tool.notes
    is_new_post_norm = "--from" not in result.options and result.options.get("--recipe") != "modern"
    if is_new_post_norm and result.options.get("--warmup") == "0":
        result.notes.append(_NO_WARMUP)
    _settle_addresses(result)
    result.notes += _account_for(arguments, tool, result)
    return result


def _apply_table(tool: Tool, result: Translation) -> None:
    result.text = result.value(tool.text).split(",")
    result.options |= {key: str(value) for key, value in tool.always.items()}
    result.options |= {key: result.old[flag] for flag, key in tool.flags.items() if result.old.get(flag)}
    for flag, counterparts in tool.values.items():
        value = result.value(flag).lower()
        if value not in counterparts:
            value = next(iter(counterparts))
            result.notes.append(f"--{flag} {result.value(flag)} has no counterpart, and is taken as {value}.")
        result.options[tool.flags[flag]] = counterparts[value]


def _settle_addresses(result: Translation) -> None:
    """Keep the addresses that Maskwright can use, and put a local path in place of any other."""

    def usable(value: str, key: str = "") -> str:
        scheme, is_address, path = value.partition("://")
        if not is_address or value.startswith(hub.PREFIX):
            return value
        if remote.is_address(value) and key not in _LOCAL_OPTIONS:
            if (note := f"{scheme}:// addresses need an extra: {extras.install_command(scheme)}") not in result.notes:
                result.notes.append(note)
            return value
        result.notes.append(f"{key or 'The text'} cannot be at {value}, so it is the local {path}: copy it as needed.")
        return path

    result.command, result.text = list(map(usable, result.command)), list(map(usable, result.text))
    result.options = {key: usable(value, key) for key, value in result.options.items()}


def _account_for(arguments: Arguments, tool: Tool, result: Translation) -> Iterator[str]:
    """Yield a note for every argument that the new command does not carry."""
    for name, typed in arguments.typed.items():
        if typed.lstrip("-").replace("-", "_") not in tool.known:
            yield f"{typed} is read as --{name}, which it abbreviates."
    for reason, flags in tool.unneeded.items():
        if present := [arguments.typed[flag] for flag in flags if arguments.values.get(flag)]:
            yield f"{', '.join(present)}: {reason}"
    unused = [
        typed
        for name, typed in arguments.typed.items()
        if name not in result.read
        and arguments.values[name]
        and (name in tool.computed or (name in tool.flags and tool.flags[name] not in result.options))
    ]
    if unused:
        yield f"{', '.join(unused)}: of no use in the new command, and not translated."
    for flag in arguments.unknown:
        guess = closest(flag.lstrip("-"), tool.known)
        yield f"{flag} is unknown, and was not translated." + (f" Did you mean {guess}?" if guess else "")
    for word in arguments.stray:
        yield f"{word} is not an argument that this tool knows, and was not translated."


def _option(key: str, value: str) -> list[str]:
    """Return the command-line words for one option."""
    if not key.startswith("--"):
        return ["--set", f"{key}={value}"]
    if key == "--lowercase":
        return [key if tools.is_true(value) else "--no-lowercase"]
    return [key, value]
