"""Addresses in buckets, and the objects there, through fsspec."""

import glob
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from maskwright import extras
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.storage.files import StrPath

# The scheme is also the name of the extra that reads it.
_SCHEMES = ("s3://", "gs://")
_TRANSFERS_AT_ONCE = 8
# A checkpoint or a corpus counts as complete once this file of it exists.
_INDEXES = ("state.json", "corpus.json")


class Object(NamedTuple):
    size: int
    # Changes with the content.
    version: str


def is_address(name: StrPath) -> bool:
    return isinstance(name, str) and name.startswith(_SCHEMES)


def filesystem(address: str) -> Any:
    scheme = address.partition(":")[0]
    extras.require(scheme, f"{scheme}://")
    import fsspec

    return fsspec.filesystem(scheme, use_listings_cache=False)


def objects(address: str) -> dict[str, Object]:
    """Return the objects that a name, a folder or a glob stands for, by their addresses."""
    scheme, _, path = address.partition("://")
    if not path.strip("/") or ".." in path.split("/"):
        raise InputError("bad-input", f"{address} names no place in a bucket.", f"Write {scheme}://BUCKET/FOLDER.")
    store = filesystem(address)
    found: dict[str, Any] = {}
    if glob.has_magic(path):
        for name, info in store.glob(path, detail=True).items():
            found |= store.find(name, detail=True) if info["type"] == "directory" else {name: info}
    else:
        found = store.find(path, detail=True)
    return {
        f"{scheme}://{name}": Object(info["size"], info.get("ETag") or info["etag"])
        for name, info in found.items()
        # Any text is a legal name for an object, also one that would lead out of the cache.
        if info["type"] == "file" and not {"", ".", ".."}.intersection(name.split("/"))
    }


def download(address: str, path: Path, advance: Callable[[float], None]) -> None:
    """Copy an object to a file, which appears once it is whole. `advance` gets the bytes as they come."""
    import fsspec

    class Progress(fsspec.Callback):  # type: ignore[misc]
        def relative_update(self, inc: int = 1) -> None:
            advance(inc)

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        filesystem(address).get_file(address, str(draft), callback=Progress())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_index(name: str) -> bool:
    return PurePosixPath(name).name in _INDEXES


def transfer(copy: Callable[[str], None], names: Iterable[str]) -> None:
    """Copy several files at once, and the indexes only after all others."""
    names = list(names)
    with ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as threads:
        list(threads.map(copy, [name for name in names if not is_index(name)]))
        list(threads.map(copy, filter(is_index, names)))


@contextmanager
def explained(action: str, address: str, kind: type[MaskwrightError] = InputError) -> Iterator[None]:
    """Turn any failure to reach a bucket into one clear error."""
    try:
        yield
    except MaskwrightError:
        raise
    except Exception as error:  # each bucket's client raises its own
        credentials = "AWS_PROFILE, AWS_ENDPOINT_URL" if address.startswith("s3") else "gcloud auth"
        fix = f"Check the name, the network and your credentials ({credentials}), and repeat the command."
        raise kind("bucket", f"Cannot {action} {address}: {first_line(error)}.", fix) from None
