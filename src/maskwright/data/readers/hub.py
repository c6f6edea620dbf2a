"""Downloads the files of a data set on the Hugging Face Hub, into the Hub's own cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from maskwright import units
from maskwright.data.readers.input_file import Split, choose_split_files
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.log import Log, StageKind

PREFIX = "hf://"
_DATA = {".parquet", ".arrow", ".jsonl", ".json", ".csv", ".tsv", ".txt"}
_BOOKKEEPING = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "state.json")
_FIX = "Write hf://datasets/OWNER/NAME, with @REVISION, a folder, a file or a glob after it if you like."


def download(address: str, split: Split, log: Log, world: ProcessGroup) -> list[Path]:
    """Return the data files at an address. Unless it names files, those of other splits are left out."""
    import huggingface_hub

    log.stage(f"listing {address}", kind=StageKind.LOADING)
    # Only rank 0 asks, so that all ranks read one commit, and the Hub is not asked by each.
    repo, commit, names = world.broadcast_object(_listing(address, split, log) if world.is_main else ("", "", []))
    log.stage(f"downloading {units.plural(len(names), 'file')} of {repo}", len(names), StageKind.LOADING)
    paths = []
    for name in names:
        with _explained(f"{name} of {address}"):
            paths.append(Path(huggingface_hub.hf_hub_download(repo, name, repo_type="dataset", revision=commit)))
        log.advance(1)
    return paths


def _listing(address: str, split: Split, log: Log) -> tuple[str, str, list[str]]:
    """Return the repository, its commit and the files to read there."""
    import huggingface_hub
    from huggingface_hub.errors import HfUriError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        uri = huggingface_hub.parse_hf_uri(address)
    except HfUriError:
        uri = None
    if not uri or uri.type != "dataset":
        raise InputError("missing-input", f"{address} names no data set on the Hub.", _FIX)
    with _explained(address), disable_progress_bars():
        # This fetches no file. It caches the commit and its whole listing, which serve when the Hub is out of reach.
        snapshot = huggingface_hub.snapshot_download(
            uri.id, repo_type="dataset", revision=uri.revision, allow_patterns=[]
        )
        commit = Path(snapshot).name
        listed = huggingface_hub.get_cached_repo_tree(uri.id, repo_type="dataset", revision=commit)
        return uri.id, commit, _chosen([file.path for file in listed], uri.path_in_repo, split, address, log)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except MaskwrightError:
        raise
    except Exception as error:  # the Hub and its HTTP client each raise their own
        fix = "Check the name and the network. For a gated or private one, run `hf auth login` or set HF_TOKEN."
        raise InputError("missing-input", f"Cannot download {what}: {first_line(error)}.", fix) from None


def _chosen(listed: list[str], pattern: str, split: Split, address: str, log: Log) -> list[str]:
    """Return the files that a path or a glob names, and the split's data files in the folders that it names."""
    from fsspec.utils import glob_translate

    paths = [path for path in map(PurePosixPath, listed) if not any(part.startswith(".") for part in path.parts)]
    places = {str(place) for path in paths for place in (path, *path.parents[:-1])}
    found = {pattern} if pattern in places else set(filter(re.compile(glob_translate(pattern)).match, places))
    named = [str(path) for path in paths if str(path) in found]
    in_folders = [
        str(path)
        for path in paths
        if _is_data(path) and str(path) not in found and (not pattern or found.intersection(map(str, path.parents)))
    ]
    if not named and not in_folders:
        raise InputError("empty-input", f"{address} holds no data files.", _FIX)
    chosen = choose_split_files(sorted(in_folders), split, address) if in_folders else []
    if left_out := sorted({*in_folders} - {*chosen}):
        log.note(f"Leaving out {units.plural(len(left_out), 'file')} of other splits, such as {left_out[0]}.")
    return sorted(named + chosen)


def _is_data(path: PurePosixPath) -> bool:
    return bool(_DATA.intersection(path.suffixes)) and path.name not in _BOOKKEEPING
