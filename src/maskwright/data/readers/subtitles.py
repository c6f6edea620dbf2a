"""Reads SubRip and WebVTT subtitles as one document, with a line for each cue.

Subtitle libraries keep WebVTT's notes and cue names in the text, or refuse a whole file for one odd time.
"""

import html
import re
from collections.abc import Iterator
from itertools import chain, pairwise

from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.open import record_lines
from maskwright.data.readers.plain import END, MAX_LINE, Item, cut

_TIME = r"-?\d+(:\d+){1,3}([,.]\d+)?"
_TIMES = re.compile(rf"\s*{_TIME}\s*[-–—]+>\s*{_TIME}")
_WORD_TIME = re.compile(r"<\d+:[\d:.]+>")
# A pronunciation above a word, a tag, and SubStation's overrides such as {\an8}.
_MARKUP = re.compile(rf"<rt>[^<]*|</?[a-zA-Z][^<>]*>|{_WORD_TIME.pattern}|\{{\\[^{{}}]*\}}")


def are_subtitles(lines: list[str]) -> bool:
    first, second, *_ = [*filter(None, map(str.strip, lines[:10])), "", ""]
    return first.split()[:1] == ["WEBVTT"] or (first.isdigit() and bool(_TIMES.match(second)))


def read(file: InputFile) -> Iterator[Item]:
    is_rolling = False
    last = ""
    for cue in _cues(file):
        # Automatic captions time each word, and show each line again above the next.
        is_rolling = is_rolling or any(map(_WORD_TIME.search, cue))
        lines = [text for line in cue if (text := " ".join(html.unescape(_MARKUP.sub("", line)).split()))]
        yield from cut(" ".join(lines[is_rolling and lines[:1] == [last] :]), MAX_LINE)
        last = lines[-1] if lines else last
    yield END


def _cues(file: InputFile) -> Iterator[list[str]]:
    """Yield the lines of each cue. In WebVTT, an empty line ends one; in SubRip, only the next one does."""
    cue: list[str] = []
    is_webvtt = False
    is_in_cue = True
    for line, following in pairwise(chain(record_lines(file.path, file.encoding), [""])):
        if _TIMES.match(line):
            yield cue
            cue, is_in_cue = [], True
        elif line.startswith("WEBVTT") or (is_webvtt and line == "\n"):
            is_webvtt, is_in_cue = True, False
        elif is_in_cue and not (_TIMES.match(following) and _names_cue(line, cue, is_webvtt)):
            cue.append(line)
            if len(cue) > MAX_LINE:  # text that has no times
                yield cue
                cue = []
    yield cue


def _names_cue(line: str, before: list[str], is_webvtt: bool) -> bool:
    return line.strip().isdigit() or (is_webvtt and not "".join(before[-1:]).strip())
