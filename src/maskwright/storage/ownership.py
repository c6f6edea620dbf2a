"""Tells the files that we wrote, and that nobody has changed since, from all others.

A hidden marker in the folder lists their checksums. While a file is being replaced it has two, so that a kill never
makes it look like the user's.
"""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from maskwright.errors import InputError
from maskwright.storage import files

# In an output folder, while a command works there.
LOCK = ".lock"
Checksums = dict[str, list[int]]


def _never(_: Path) -> bool:
    return False


@dataclass(frozen=True)
class Ledger:
    """The marker of one kind of output in one folder."""

    folder: Path
    kind: Literal["run", "export", "report"]
    # Recognises our files by their content, in a folder from before there were markers.
    looks_like_ours: Callable[[Path], bool] = _never

    @property
    def marker(self) -> Path:
        return self.folder / f".maskwright-{self.kind}"

    def read(self) -> Checksums | None:
        """Return what the marker lists, or None if there is no marker."""
        try:
            return dict(json.loads(self.marker.read_bytes())["maskwright_files"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Return those of the names under which something stands that is not ours to replace."""
        listed = self.read()
        return [name for name in names if os.path.lexists(self.folder / name) and not self._owns(name, listed)]

    def require_own(self, names: Iterable[str]) -> None:
        if foreign := self.foreign(names):
            raise would_overwrite(self.folder / foreign[0])

    def mark(self, names: Iterable[str]) -> None:
        """Give the folder its marker if it has none, listing those of these files that look like ours."""
        if self.read() is None:
            ours = [name for name in names if self._owns(name, None)]
            self._save({name: [files.checksum(self.folder / name)] for name in ours})

    def write(self, name: str, content: str) -> None:
        """Write one file, unless something foreign stands in its place."""
        self.require_own([name])
        with files.drafted(self.folder / name) as draft:
            draft.write_bytes(content.encode(errors="backslashreplace"))
            self.install({name: draft})

    def install(self, drafts: dict[str, Path]) -> None:
        """Move finished files to their names in the folder. The caller has checked that these are ours."""
        self.mark(drafts)
        earlier = self.read() or {}
        new = {name: [files.checksum(draft)] for name, draft in drafts.items()}
        self._save(earlier | {name: earlier.get(name, []) + new[name] for name in new})
        for name, draft in drafts.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            draft.replace(self.folder / name)
        self._save(earlier | new)

    def remove(self, name: str) -> None:
        """Delete one of our files, if it is there."""
        listed = self.read() or {}
        if name in listed and not self.foreign([name]):
            (self.folder / name).unlink(missing_ok=True)
            self._save({other: checksums for other, checksums in listed.items() if other != name})

    def _owns(self, name: str, listed: Checksums | None) -> bool:
        path = self.folder / name
        if not path.is_file():
            return False
        if listed is None:
            return self.looks_like_ours(path)
        return name in listed and files.checksum(path) in listed[name]

    def _save(self, listed: Checksums) -> None:
        if os.path.lexists(self.marker) and self.read() is None:
            raise would_overwrite(self.marker)
        files.write_atomically(self.marker, json.dumps({"maskwright_files": listed}))


def require_absent(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise would_overwrite(folder / name)


def would_overwrite(path: Path) -> InputError:
    message = f"This command would overwrite {path}, which Maskwright did not write or which has changed since."
    return InputError("output-exists", message, "Move that away, or write to another folder.")
