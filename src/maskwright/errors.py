"""Errors meant for users: each has a stable code, a cause with its place, a fix and an exit status."""

import difflib
from collections.abc import Iterable

_OUT_OF_MEMORY_PHRASES = (
    "out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "RESOURCE_EXHAUSTED",
    "OUT_OF_DEVICE_MEMORY", "OUT_OF_HOST_MEMORY", "OUT_OF_RESOURCES",
)  # fmt: skip


class MaskwrightError(Exception):
    """A run failed."""

    exit_status = 1
    # In a job of many ranks: rank 0 reports this one.
    told_elsewhere = False

    def __init__(self, code: str, message: str, fix: str) -> None:
        super().__init__(code, message, fix)
        self.code = code
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"


class InputError(MaskwrightError):
    """The input or the settings are wrong."""

    exit_status = 2


class Stopped(MaskwrightError):
    """A signal stopped the work; repeating the call resumes it."""

    exit_status = 75


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is probably a misspelling of, if there is one."""
    options = list(choices)
    last_part = word.rpartition(".")[2]
    same_last_part = [option for option in options if option.rpartition(".")[2] == last_part]
    matches = same_last_part or difflib.get_close_matches(word, options, n=1)
    return matches[0] if matches else None


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the fix for a misspelt name: the closest choice, or else all of them."""
    options = list(choices)
    if match := closest(word, options):
        return f"Did you mean {match}?"
    return f"Choose from: {', '.join(options)}." if len(options) <= 20 else "The manual's reference lists them all."


def first_line(error: BaseException) -> str:
    """Return another library's error, cut short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an allocation failed. Only CUDA's allocator has an error class; the others differ by message."""
    has_own_class = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    # oneDNN's words. With " descriptor" after them, they mean that it lacks a kernel.
    is_from_onednn = first_line(error).endswith("could not create a primitive")
    return has_own_class or is_from_onednn or any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)
