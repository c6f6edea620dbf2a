"""What one person made of one text, in terms that every tool's export is put into."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from maskwright.data.readers.input_file import Record

# The answer of someone who chose no class. Unlike an empty list, it is no sign that a text can have several.
NO_CHOICE = ""


class Annotation(NamedTuple):
    # The text and what came with it, without the answers.
    record: Record
    # Classes or spans, by the tool's name for the question. A question that is absent was not answered.
    answers: dict[str, Any]
    # What the annotations of one text share, of which the later ones come last. None if it stands alone.
    task: Hashable = None
    # Whether the tool marks it as the right one among those.
    is_final: bool = False


def without(record: Record, *names: str) -> Record:
    """Return a record without these fields and its lists, which could be taken for answers."""
    fields = {name: value for name, value in record.fields.items() if name not in names and not isinstance(value, list)}
    return record._replace(fields=fields)


def are_spans(answer: Any) -> bool:
    return isinstance(answer, list) and any(isinstance(member, list | dict) for member in answer)
