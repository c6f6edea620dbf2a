"""Translates other trainers' command lines into Maskwright's."""

import re
from collections.abc import Callable, Iterator, Sequence

from maskwright import extras
from maskwright.data.readers import hub
from maskwright.errors import InputError, closest
from maskwright.foreign.commands import finetuning, libraries, originals, shell, substitutions, tools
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
    "Transformers GLUE": finetuning.glue,
    "Transformers NER": finetuning.ner,
    "Transformers QA": finetuning.qa,
    "Transformers SQuAD": finetuning.squad,
    "BERT classifier": finetuning.bert_classifier,
    "BERT SQuAD": finetuning.bert_squad,
}
_NO_WARMUP = (
    "no-warmup: without a warm-up, this post-norm model is likely to stay at the word-frequency loss (about 7.3). "
    "Change --warmup 0 to --warmup 4000 or more."
)
# These are read from the local disk only.
_TO_PREDICT = "The file to predict for"
_LOCAL_OPTIONS = ("--config", "--tokenizer", _TO_PREDICT)
_SWITCHES = ("--lowercase", "--header", "--quotes")


def translate(pasted: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Return the new commands, each as a list of words, and notes on the translation."""
    commands = []
    notes = []
    refusals = []
    script = shell.read(pasted)
    for words in script.commands:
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
        first = [*result.launcher.prefix, "maskwright", *result.command, *result.text]
        commands.append([*first, *_as_words(result.options)])
        if result.prediction:
            model, file, options = result.prediction
            commands.append(["maskwright", "predict", model, file, *_as_words(options)])
        notes += result.notes
    if not commands:
        raise refusals[0] if refusals else tools.unknown_tool("This is not a command that Maskwright can translate.")
    notes += [f"{text} is taken as its default, {value or 'nothing'}." for text, value in script.assumed.items()]
    # A note is printed as a shell comment, which a line break would end.
    return commands, [" ".join(note.split()) for note in notes]


def _translate(invocation: Invocation, tool: Tool, batch_options: Sequence[str]) -> Translation:
    arguments = tools.parse(invocation.arguments, tool)
    launcher = read_launcher(invocation.launcher, batch_options)
    defaults = {flag: str(value) for flag, value in tool.defaults.items()}
    given = {flag: value.replace("s3a://", "s3://") for flag, value in arguments.values.items()}  # Hadoop's name
    result = Translation(defaults | given, defaults, invocation.program, launcher, [tool.command])
    result.notes += launcher.notes
    if not re.fullmatch(tool.script, invocation.program):
        result.notes.append(f"By its flags, this is {tool.name}'s {tool.example}.")
    _apply_table(tool, result)
    if tool.name in RULES:
        RULES[tool.name](result)
    if not any(result.text):
        result.text = ["TEXT"]
        result.notes.append("Replace TEXT with your text: the old command names no input.")
    if result.command[0] == tool.command:
        result.options.setdefault("--out", "run" if tool.command == "pretrain" else "corpus")
        result.notes += tool.notes
    is_new = tool.command == "pretrain" and "--from" not in result.options
    if is_new and result.options.get("--recipe") != "modern" and result.options.get("--warmup") == "0":
        result.notes.append(_NO_WARMUP)
    _settle_addresses(result)
    result.notes += _account_for(arguments, tool, result)
    if unknown := _substitutions(arguments, tool, launcher.prefix):
        result.notes.append(
            f"Write out {', '.join(unknown)} and migrate again: only a shell has the value, and here it is plain text."
        )
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _apply_table(tool: Tool, result: Translation) -> None:
    result.text = [
        substitutions.shown(name) for name in substitutions.hidden(f",{result.value(tool.text)}").split(",") if name
    ]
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
            result.notes.append(f"{scheme}:// addresses need an extra: {extras.install_command(scheme)}")
            return value
        result.notes.append(f"{key or 'The text'} cannot be at {value}, so it is the local {path}: copy it as needed.")
        return path

    result.command = list(map(usable, result.command))
    result.text = [usable(name, _TO_PREDICT if result.command[0] == "predict" else "") for name in result.text]
    result.options = {key: usable(value, key) for key, value in result.options.items()}
    if result.prediction:
        model, file, options = result.prediction
        result.prediction = (usable(model), usable(file, _TO_PREDICT), options)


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
        if substitutions.found_in(word):
            yield f"{word} may hold more arguments, and was not translated."
        elif word.endswith(".json"):
            yield f"{word} was not read. If it holds the settings, write them as flags and migrate again."
        else:
            yield f"{word} is not an argument that this tool knows, and was not translated."


def _substitutions(arguments: Arguments, tool: Tool, prefix: Sequence[str]) -> list[str]:
    """Return the substitutions that are left in the old command, if they bear on the new one."""
    dropped = {flag for flags in tool.unneeded.values() for flag in flags}
    words = [*prefix, *(value for flag, value in arguments.values.items() if flag not in dropped), *arguments.stray]
    return list(dict.fromkeys(found for word in words for found in substitutions.found_in(word)))


def _as_words(options: dict[str, str]) -> list[str]:
    """Return the flags, and then the other settings."""
    return [word for key in sorted(options, key=lambda key: key[0] != "-") for word in _option(key, options[key])]


def _option(key: str, value: str) -> list[str]:
    """Return the command-line words for one option."""
    if not key.startswith("--"):
        return ["--set", f"{key}={value}"]
    if key in _SWITCHES:
        return [key if tools.is_true(value) else f"--no-{key[2:]}"]
    return [key, value]
