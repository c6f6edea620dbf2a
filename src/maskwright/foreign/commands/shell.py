"""Splits a pasted command line, or a short script, into the words of each command. It runs nothing."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from maskwright.errors import InputError
from maskwright.foreign.commands.substitutions import Variables, hidden, shown

# In characters, before and after variables are filled in. Real commands have a few thousand.
_LONGEST = 100_000
# What word processors and web pages make of quotes, dashes and spaces.
_TYPOGRAPHY = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "\xa0": " ", "\ufeff": "", "\u200b": ""})
_LONG_DASH = re.compile(r"(?<!\S)[–—]-?(?=[A-Za-z])")
# Quoted text is matched only so that it is passed over.
_NOISE = re.compile(
    r"""(?P<quoted>'[^']*'|"[^"]*")"""
    r"|(?<!\S)#.*"  # a comment
    r"|(?<!\S)[12&]?>>?&? *[^\s;&|]+"  # a redirection
    r"|(?<!\S)\\(?=[ \t]|--)|\\(?=[ \t]+--)"  # a line break that was lost
)
_INLINE_COMMENT = re.compile(r"`#[^`]*`")
_PROMPT = re.compile(r"^(?:```.*|(?:\(\S+\) )?(?:\S+@\S+)?[$%] |!)")
_CONTINUED = re.compile(r"(?:\\|(?<!\S)[\^`])$")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Script(NamedTuple):
    commands: list[list[str]]
    # The substitutions whose default was taken, and that default.
    assumed: dict[str, str]


def read(pasted: Sequence[str]) -> Script:
    """Return the commands in one string; several strings are one command that a shell has split already.

    Variables that the text sets are filled in. Those that it exports come before each later command, as `NAME=value`.
    """
    _require_short(sum(map(len, pasted)))
    if len(pasted) != 1:
        # A shell leaves a space in front of the word after a stray backslash; '' is a value.
        return Script([[word.lstrip() for word in pasted if not re.fullmatch(r"[ \\\n]+", word)]], {})
    variables = Variables()
    exported: list[str] = []
    found = []
    length = 0
    for raw in _statements(pasted[0]):
        words: list[str] = []
        for word in raw:
            # An upper bound, so that variables that are made of each other cannot fill the memory.
            names = re.findall(r"\$\{?(\w+)", word)
            _require_short(length + sum(len(variables.values.get(name, "")) for name in names))
            filled = variables.fill_in(word)
            length += len(filled)
            # One variable may hold several flags, or the launcher.
            is_several = word.startswith("$") and (filled.startswith("-") or not words)
            words += map(shown, hidden(filled).split()) if is_several else [filled]
        if words and words[0] in ("do", "then", "else"):
            del words[0]
        is_export = words[:1] == ["export"]
        assignments = [match for word in words if (match := _ASSIGNMENT.fullmatch(word))]
        if is_export or len(assignments) == len(words):
            variables.values |= {match[1]: match[2] for match in assignments}
            exported += [match[0] for match in assignments if is_export and match[1] == "CUDA_VISIBLE_DEVICES"]
        else:
            found.append([*exported[-1:], *words])
    return Script(found, variables.assumed)


def batch_options(pasted: Sequence[str]) -> list[str]:
    """Return the words of a job script's `#SBATCH` lines."""
    return [word for line in re.findall(r"(?m)^#SBATCH (.*)", pasted[0] if pasted else "") for word in line.split()]


def _require_short(length: int) -> None:
    if length > _LONGEST:
        message = f"That command is longer than {_LONGEST:,} characters."
        raise InputError("bad-input", message, "Give only the training command, with any glob in quotes.")


def _statements(text: str) -> Iterator[list[str]]:
    """Yield the words between one `;`, `&&` or line break and the next. What follows a pipe is left out."""
    for line in _logical_lines(text):
        # A backslash before a letter is from a Windows path.
        lexer = shlex.shlex(re.sub(r"\\(?=\w)", r"\\\\", hidden(line)), posix=True, punctuation_chars=";&|")
        lexer.whitespace_split = True
        lexer.commenters = ""
        words: list[str] = []
        is_piped = False
        for word in [*lexer, ";"]:
            if word not in (";", "&", "&&", "||", "|", "|&"):
                words.append(shown(word))
                continue
            if words and not is_piped:
                yield words
            words = []
            is_piped = word in ("|", "|&")


def _logical_lines(text: str) -> list[str]:
    """Return the lines without comments. One that starts with a flag joins the one before, even without a backslash."""
    lines: list[list[str]] = []
    is_continued = False
    for raw in _LONG_DASH.sub("--", text.translate(_TYPOGRAPHY)).splitlines():
        line = hidden(_INLINE_COMMENT.sub(" ", _PROMPT.sub("", raw.strip())))
        line = _NOISE.sub(lambda match: match["quoted"] or " ", line).strip()
        if not line:
            continue
        if not (lines and (is_continued or line.startswith("-"))):
            lines.append([])
        is_continued = bool(_CONTINUED.search(line))
        lines[-1].append(_CONTINUED.sub("", line))
    return [" ".join(parts) for parts in lines]
