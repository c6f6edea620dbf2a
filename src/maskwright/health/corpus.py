"""Findings from a corpus's audit."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log

# The shares above which a corpus gets a warning. All are guesses.
UNKNOWN_RATE = 0.01
_LOST_RATE = 0.01
DUPLICATE_RATE = 0.2
# Scripts, styles and menus come with tags and are not counted, so text with this share is mostly not prose.
_MARKUP_RATE = 0.2
_OWN_TOKENIZER = "Train a tokenizer on this text with --tokenizer bpe, or use one made for its language."


def audit_findings(audit: Mapping[str, Any]) -> Iterator[Finding]:
    """Warn of unknown tokens, characters lost in tokenization, duplicate lines and markup."""
    if audit.get("unknown_rate", 0) > UNKNOWN_RATE:
        yield unknown_tokens(audit)
    if audit.get("lost_rate", 0) > _LOST_RATE:
        examples = ", ".join(audit["lost_examples"])
        message = f"The tokenizer loses {audit['lost_rate']:.1%} of the text's characters, most often {examples}."
        yield Finding("lossy-tokenizer", "warning", message, _OWN_TOKENIZER)
    if audit.get("duplicate_rate", 0) > DUPLICATE_RATE:
        yield _duplicates(audit)
    if audit.get("markup_rate", 0) > _MARKUP_RATE:
        message = f"At least {audit['markup_rate']:.0%} of the text is markup, which the model would spend itself on."
        fix = "Save each web page as a .html file, of which only the main text is read; or remove the tags first."
        yield Finding("markup", "warning", message, fix)


def warn_of_unread(messages: Iterable[str], log: Log) -> None:
    """Warn of the documents, pages and sections that gave no text. A corpus keeps the messages, for all who use it."""
    for message in messages:
        fix = "If that should be read, save it as plain text; a scan takes OCR."
        log.emit(Finding("skipped-input", "warning", message, fix, subject=message))


def unknown_tokens(audit: Mapping[str, Any]) -> Finding:
    """Return the warning about unknown tokens, whatever their share."""
    examples = ", ".join(map(repr, audit["unknown_examples"]))
    such_as = f", such as {examples}" if examples else ""
    message = f"The tokenizer makes {audit['unknown_rate']:.1%} of the tokens unknown{such_as}."
    return Finding("unknown-tokens", "warning", message, _OWN_TOKENIZER)


def _duplicates(audit: Mapping[str, Any]) -> Finding:
    message = f"{audit['duplicate_rate']:.0%} of the text repeats earlier lines"
    if worst := audit["worst_duplicate"]:
        message += f"; the worst, {worst[:80]!r}, occurs at least {audit['worst_duplicate_count']:,} times"
    fix = "The model will learn the repeats by heart. --dedup removes whole documents that repeat."
    if "removed" in audit:
        fix = "These lines repeat within documents that differ, so --dedup keeps them. Remove them first."
    return Finding("duplicates", "warning", f"{message}.", fix)
