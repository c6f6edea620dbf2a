"""Checks the arguments of the public functions."""

import functools
import glob
import inspect
import os
import re
import reprlib
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import Any, ParamSpec, TypeVar

from maskwright.config.catalogue import SETTINGS, keywords, with_keywords
from maskwright.errors import InputError, closest
from maskwright.storage.files import StrPath

Paths = StrPath | Sequence[StrPath]
_LONGEST_FILE_NAME = 255
_SAMPLE = 100
_P = ParamSpec("_P")
_R = TypeVar("_R")


def keywords_of(command: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Let a function's `**settings` be those that have a flag in this command, and show them in its `help`."""
    settings = keywords(command)

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        signature = with_keywords(function, dict.fromkeys(settings, inspect.Parameter.empty))

        @functools.wraps(function)
        def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            for name in kwargs:
                if name not in signature.parameters:
                    raise _unknown_keyword(function.__name__, name, signature.parameters)
            return function(*args, **kwargs)

        described = (f"{name}: {setting.help}" for name, setting in settings.items())
        checked.__doc__ = "\n    ".join([f"{inspect.getdoc(function)}\n\nSettings:", *described])
        vars(checked)["__signature__"] = signature
        return checked

    return decorate


def _unknown_keyword(function: str, name: str, known: Collection[str]) -> InputError:
    if name in SETTINGS and "set" in known:
        fix = f"Give it as set={{{name!r}: ...}}."
    else:
        fix = f"Did you mean {match}?" if (match := closest(name, known)) else f"See help(maskwright.{function})."
    return InputError("unknown-setting", f"{function}() has no keyword {name!r}.", fix)


def path_list(paths: Paths) -> list[StrPath]:
    """Return one path or several as a list, refusing text or data that was passed in place of a path."""
    found = list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    for path in found:
        if not isinstance(path, str | os.PathLike) or _is_prose(os.fspath(path)):
            given = reprlib.repr(path) if isinstance(path, str) else f"A {type(path).__name__}"
            fix = "Give a path; or a list, a dict, a DataFrame, a Dataset, or strings as maskwright.Texts(strings)."
            raise InputError("bad-input", f"{given} is not a path.", fix)
    return found


def one_path(paths: Paths) -> StrPath:
    found = path_list(paths)
    if not found:
        raise InputError("empty-input", "The list has no rows.", "Give data that has.")
    if len(found) > 1:
        fix = "Name one file. If they are texts, wrap them as maskwright.Texts(strings)."
        raise InputError("bad-input", f"{reprlib.repr(found)} are taken for {len(found):,} paths.", fix)
    return found[0]


def are_paths(items: Sequence[Any]) -> bool:
    """Say whether a list names files. One that is mistyped must not be taken for text, so text needs evidence."""
    sample = items[:_SAMPLE]
    if not all(isinstance(item, str | os.PathLike) for item in sample):
        return False
    texts = [item for item in sample if isinstance(item, str) and _is_text(item)]
    return len(texts) <= len(sample) / 2 or any(map(os.path.exists, sample))


def _is_text(item: str) -> bool:
    # Some scripts have no spaces.
    has_words = len(item.split()) > 2 or sum(not character.isascii() for character in item[:100]) > 5
    return _is_prose(item) or (has_words and not re.search(r"\.\w+$|^\S*[/\\]", item))


def _is_prose(name: str) -> bool:
    """Say whether this is too long for a file's name, or is a sentence that names nothing."""
    if any(len(part.encode(errors="replace")) > _LONGEST_FILE_NAME for part in PurePath(name).parts):
        return True
    is_sentence = " " in name and name.rstrip().endswith((".", "!", "?"))
    return is_sentence and not glob.glob(name)  # noqa: PTH207
