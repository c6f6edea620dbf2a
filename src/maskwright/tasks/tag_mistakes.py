"""Shows a tagger's mistakes in the sentence where it makes most."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Set

from maskwright.data.characters import SENTENCE_END
from maskwright.data.readers.annotated import Span
from maskwright.tasks.base import LONGEST_SHOWN, Mistake


def in_worst_sentence(text: str, expected: Set[Span], given: Set[Span]) -> Mistake:
    """Beside the usual keys it has the sentence's `start` in the text, and its spans from there as `marks`."""
    wrong = sorted(expected ^ given)
    if not wrong:
        return 0, {}
    start, end = _excerpt(text, wrong)
    shown = {
        side: sorted(span for span in spans if span.start < end and start < span.end)
        for side, spans in (("expected", expected), ("predicted", given))
    }
    both = expected & given
    listed = {
        side: [f"{text[at:to][:LONGEST_SHOWN]}: {label}" for at, to, label in spans if (at, to, label) not in both]
        for side, spans in shown.items()
    }
    marks = {
        side: [
            [max(at, start) - start, min(to, end) - start, label, (at, to, label) in both] for at, to, label in spans
        ]
        for side, spans in shown.items()
    }
    return sum(map(len, listed.values())), {"text": text[start:end], "start": start, **listed, "marks": marks}


def _excerpt(text: str, wrong: list[Span]) -> tuple[int, int]:
    if len(text) <= LONGEST_SHOWN:
        return 0, len(text)
    # A span may go on past a full stop, as after an initial.
    inside = {found.end() for span in wrong for found in SENTENCE_END.finditer(text, span.start, span.end)}
    edges = [0, *(found.end() for found in SENTENCE_END.finditer(text) if found.end() not in inside), len(text)]
    sentence, _ = Counter(bisect_right(edges, span.start, hi=len(edges) - 1) for span in wrong).most_common(1)[0]
    start, end = edges[sentence - 1 : sentence + 1]
    first = next(span.start for span in wrong if span.start >= start)
    start = max(start, min(first - LONGEST_SHOWN // 4, end - LONGEST_SHOWN))
    return start, start + len(text[start : min(end, start + LONGEST_SHOWN)].rstrip())
