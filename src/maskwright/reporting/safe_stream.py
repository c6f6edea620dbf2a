"""Terminal output that tolerates a closed pipe and escapes control characters."""

import contextlib
import os
import re
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that users' data cannot steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0]).strip("'"), text)


class SafeStream:
    """A text stream that goes quiet, rather than raising, once its pipe or terminal has closed."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        if self._stream:
            try:
                encodable = text.encode(self.encoding, "backslashreplace").decode(self.encoding)
                self._stream.write(encodable)
                self._stream.flush()
            except (OSError, ValueError):
                # Python flushes the stream again at exit, and would turn the failure into the exit status.
                with contextlib.suppress(OSError, ValueError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
                self._stream = None
        return len(text)

    def flush(self) -> None:
        """Do nothing: every write is flushed already."""

    def isatty(self) -> bool:
        return bool(self._stream and self._stream.isatty())
