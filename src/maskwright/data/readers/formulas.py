"""Writes raised digits and equations on one line, so that 10⁶ does not become 106, nor ½ 12."""

import re

# Stands between the parts of an equation until `spaced` sees whether they need a space. XML cannot hold it.
GAP = "\x1f"
# The sign before each part of a structure, under Word's names and MathML's.
_SIGNS = {
    **dict.fromkeys(("f", "mfrac"), ("", "/")),
    **dict.fromkeys(("sSup", "limUpp", "msup"), ("", "^")),
    **dict.fromkeys(("sSub", "limLow", "msub", "munder"), ("", "_")),
    **dict.fromkeys(("sSubSup", "msubsup", "munderover"), ("", "_", "^")),
    **dict.fromkeys(("rad", "msqrt", "mroot"), ("^", "√")),
    "nary": ("_", "^", GAP),
}
_ONE_TERM = re.compile(r"[-−]?[\d.,]+|[^\W\d_]+|.|\([^()]*\)")
# A raised mark after a longer word, or after punctuation, is taken for a footnote's.
_BASE = re.compile(r"(\d|\)|(?<![^\W\d])[A-Za-zµα-ω]{1,2})\Z")
# Not the endings of 1st, 2e and 1o, nor [1], * and ®.
_EXPONENT = re.compile(r"[-−–+(]*(\d|[b-df-np-zA-Zα-ω]\b)")


def sign(before: str, text: str, is_raised: bool) -> str:
    """Return what to write between raised or lowered text and the text before it."""
    if is_raised:
        return "^" if _BASE.search(before[-3:]) and _EXPONENT.match(text) else ""
    return "_" if before[-1:].isdigit() and text[:1].isdigit() else ""


def structure(name: str, parts: list[str]) -> str:
    """Join the parts of a fraction, a power or any other element of an equation."""
    if len(signs := _SIGNS.get(name, ())) == len(parts):
        terms = (spaced(part).strip() for part in parts)
        parts = ["".join(mark + _bracketed(term) for mark, term in zip(signs, terms, strict=True) if term)]
    return GAP + GAP.join(parts) + GAP


def spaced(text: str) -> str:
    return re.sub(rf"(?<=\w){GAP}+(?=\w)", " ", text).replace(GAP, "")


def _bracketed(term: str) -> str:
    return term if _ONE_TERM.fullmatch(term) else f"({term})"
