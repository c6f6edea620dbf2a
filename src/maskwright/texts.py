"""Marks strings as text, where they would otherwise be taken for paths."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Texts:
    """Documents in memory, one a string. Any iterable will do, and is read once."""

    documents: Iterable[str]
