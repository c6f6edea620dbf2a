"""Downloads the files of a data set on the Hugging Face Hub, into the Hub's own cache."""

import fnmatch
import re
from pathlib import Path, PurePosixPath

from maskwright import units
from maskwright.data.readers import splits
from maskwright.data.readers.input_file import Split
from maskwright.errors import InputError, first_line
from maskwright.telemetry.log import Log, StageKind

PREFIX = "hf://"
_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?/?(?P<pattern>.*)")
_DATA = {".parquet", ".arrow", ".jsonl", ".json", ".csv", ".tsv", ".txt"}
_BOOKKEEPING = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "state.json")
_FIX = "Write hf://datasets/OWNER/NAME, with @REVISION, a folder, a file or a glob after it if you like."


def download(address: str, split: Split | None, log: Log) -> list[Path]:
    """Return the data files at an address. Unless it names files, those of other splits are left out."""
    import huggingface_hub

    match = _ADDRESS.fullmatch(address)
    if not match:
        raise InputError("missing-input", f"{address} names no data set on the Hub.", _FIX)
    repo = match["repo"]
    log.stage(f"listing {address}", kind=StageKind.LOADING)
    try:
        info = huggingface_hub.dataset_info(repo, revision=match["revision"])
        names = _chosen([file.rfilename for file in info.siblings or []], match["pattern"], split, address, log)
        log.stage(f"downloading {units.plural(len(names), 'file')} of {repo}", len(names), StageKind.LOADING)
        paths = []
        for name in names:
            paths.append(Path(huggingface_hub.hf_hub_download(repo, name, repo_type="dataset", revision=info.sha)))
            log.advance(1)
    except InputError:
        raise
    except Exception as error:  # the Hub and its HTTP client each raise their own
        fix = "Check the name and the network. For a gated or private one, run `hf auth login` or set HF_TOKEN."
        raise InputError("missing-input", f"Cannot download {address}: {first_line(error)}.", fix) from None
    return paths


def _chosen(listed: list[str], pattern: str, split: Split | None, address: str, log: Log) -> list[str]:
    if named := fnmatch.filter(listed, pattern):
        return sorted(named)
    in_folder = [name for name in listed if PurePosixPath(name).is_relative_to(pattern)]
    names = sorted(name for name in in_folder if _is_data(PurePosixPath(name)))
    if not names:
        raise InputError("empty-input", f"{address} holds no data files.", _FIX)
    chosen = splits.choose_files(names, split, address) if split else names
    if left_out := [name for name in names if name not in chosen]:
        log.note(f"Leaving out {units.plural(len(left_out), 'file')} of other splits, such as {left_out[0]}.")
    return chosen


def _is_data(path: PurePosixPath) -> bool:
    return bool(_DATA.intersection(path.suffixes)) and path.name not in _BOOKKEEPING
