"""Divides the input files into parts that are read apart, so that the ranks of a job can share the reading.

The parts depend on the files alone, and so the corpus does not depend on the number of ranks.
"""

from collections.abc import Mapping
from typing import NamedTuple

from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.sources import Group, Source

# A part ends with the file that takes it to this size. Shards end there too, so changing it changes large corpora.
PART_BYTES = 256_000_000
Inspected = Mapping[Source, InputFile]


class Part(NamedTuple):
    """Consecutive files of one group."""

    group: Group
    sources: Inspected


def by_group(sources: Inspected) -> list[Part]:
    groups = dict.fromkeys(source.group for source in sources)
    return [Part(group, {source: sources[source] for source in sources if source.group == group}) for group in groups]


def divided(sources: Inspected) -> list[Part]:
    parts = []
    for group, members in by_group(sources):
        runs: list[list[Source]] = [[]]
        size = 0
        for source in members:
            if size >= PART_BYTES:
                runs.append([])
                size = 0
            runs[-1].append(source)
            size += source.path.stat().st_size
        parts += [Part(group, {source: members[source] for source in run}) for run in runs]
    return parts


def readers(part: int, parts: int, ranks: int) -> range:
    """Return the ranks that read the part of this number. There are several only if the ranks outnumber the parts."""
    return range(part % ranks, ranks, parts)
