"""Findings from a corpus's audit."""

from collections.abc import Iterator, Mapping
from typing import Any

from maskwright.telemetry.events import Finding

UNKNOWN_RATE = 0.01
LOST_RATE = 0.01
DUPLICATE_RATE = 0.2
_OWN_TOKENIZER = "Train a tokenizer on this text with --tokenizer bpe, or use one made for its language."


def audit_findings(audit: Mapping[str, Any]) -> Iterator[Finding]:
    if audit.get("unknown_rate", 0) > UNKNOWN_RATE:
        yield unknown_tokens(audit)
    if audit.get("lost_rate", 0) > LOST_RATE:
        message = (
            f"The tokenizer loses {audit['lost_rate']:.1%} of the text's characters, "
            f"most often {', '.join(audit['lost_examples'])}."
        )
        yield Finding("lossy-tokenizer", "warning", message, _OWN_TOKENIZER)
    if audit.get("duplicate_rate", 0) > DUPLICATE_RATE:
        worst = (
            f"; the worst, {audit['worst_duplicate'][:80]!r}, occurs at least {audit['worst_duplicate_count']:,} times"
        )
        message = (
            f"{audit['duplicate_rate']:.0%} of the text repeats earlier lines{worst * bool(audit['worst_duplicate'])}."
        )
        yield Finding("duplicates", "warning", message, "Remove the repeats first: the model will learn them by heart.")


def unknown_tokens(audit: Mapping[str, Any]) -> Finding:
    examples = ", ".join(map(repr, audit["unknown_examples"]))
    such_as = f", such as {examples}" if examples else ""
    message = f"The tokenizer makes {audit['unknown_rate']:.1%} of the tokens unknown{such_as}."
    return Finding("unknown-tokens", "warning", message, _OWN_TOKENIZER)
