"""Transformers, without its warnings and progress bars; and the Hub: one download for all ranks, and pushing."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from maskwright import units
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage.buckets import inputs, remote
from maskwright.storage.export_folder import (
    CARD,
    HEAD_FILES,
    MODULES,
    ONNX,
    ONNX_INT8,
    SENTENCE_CONFIG,
    TRANSFORMER_CONFIG,
)
from maskwright.telemetry.log import Log, StageKind

_FIXES = {
    "model": "Name a run, a Transformers folder, or a Hub model that this machine can reach.",
    "tokenizer": "Name a kind to train (wordpiece, bpe, unigram), a file, a folder or a Hub model.",
}
_FILE_SUFFIXES = (".txt", ".json", ".model")
_LOGIN = "For a gated or private one, accept its terms on the Hub, and run `hf auth login` or set HF_TOKEN."
# In Transformers' order of preference. An index lists the files of a model that has several.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# What chooses and sets up a tokenizer's class, and XLM's files, whose class cannot be built without Moses.
_TOKENIZER_FILES = (
    "config.json", "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt",
)  # fmt: skip


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Import and yield `transformers`, silenced for the duration."""
    import huggingface_hub.utils.logging as hub_logging
    import transformers

    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    hub_verbosity = hub_logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    hub_logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        hub_logging.set_verbosity(hub_verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def locate(name: str, what: str) -> str:
    """Return what to give `from_pretrained`. Something that is plainly a path is never looked up on the Hub."""
    is_run_in_bucket = remote.is_address(name) and inputs.exists(f"{name.rstrip('/')}/model/config.json")
    path = Path(inputs.fetch(f"{name.rstrip('/')}/model" if is_run_in_bucket else name, Log())).expanduser()
    if path.is_dir():
        return str(path / "model" if (path / "model" / "config.json").exists() else path)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", name) and path.suffix not in _FILE_SUFFIXES
    if path.exists() or not is_hub_name:
        problem = "is a file, not a folder" if path.exists() else "does not exist"
        raise InputError("missing-input", f"The {what} {name} {problem}.", _FIXES[what])
    return name


@contextmanager
def loading(name: str, what: str) -> Iterator[None]:
    """Turn any failure to load a model or tokenizer into one clear error."""
    try:
        yield
    except MaskwrightError:
        raise
    except Exception as error:  # Transformers, the Hub and the file formats each raise their own
        where = "from that folder" if Path(name).expanduser().exists() else "as a folder or from the Hub"
        message = f"Cannot load the {what} {name} {where}: {first_line(error)}."
        is_closed = any(word in str(error) for word in ("gated", "private"))
        fix = f"{_FIXES[what]} {_LOGIN}" if is_closed else _FIXES[what]
        raise InputError(f"bad-{what}", message, fix) from None


def local_folder(name: str, log: Log, world: ProcessGroup) -> Path:
    """Return the folder that holds a model, which is named by a path, or as `owner/name` or `owner/name@revision`."""
    source = locate(name, "model")
    if Path(source).is_dir():
        return Path(source)
    repo, _, revision = source.partition("@")
    # The Hub turns away a job whose ranks all ask at once.
    folder = world.broadcast_object(_download(name, repo, revision or None, log) if world.is_main else None)
    assert folder
    if world.is_main or any((folder / file).exists() for file in _WEIGHTS):
        return folder
    return _download(name, repo, folder.name, log)


def tokenizer_folder(name: str) -> Path:
    """Return the folder that holds a tokenizer, which is named as a model is."""
    source = locate(name, "tokenizer")
    if Path(source).is_dir():
        return Path(source)
    repo, _, revision = source.partition("@")
    with quiet_transformers() as transformers, loading(name, "tokenizer"):
        find = partial(transformers.utils.cached_file, repo, revision=revision or None)
        # Any one file tells the commit, and a tokenizer may have been published alone.
        found = find("tokenizer_config.json", _raise_exceptions_for_missing_entries=False) or find("config.json")
        folder = Path(found or find("tokenizer.json")).parent
        _download_tokenizer(transformers, repo, folder.name, Log())
    return folder


def _download(name: str, repo: str, revision: str | None, log: Log) -> Path:
    with quiet_transformers() as transformers, loading(name, "model"):
        folder = Path(transformers.utils.cached_file(repo, "config.json", revision=revision)).parent
        commit = folder.name
        _download_tokenizer(transformers, repo, commit, log)
        files = [CARD, *HEAD_FILES]
        if modules := _fetch(repo, MODULES, commit, log):
            files += [TRANSFORMER_CONFIG, SENTENCE_CONFIG]
            files += [f"{module['path']}/config.json" for module in json.loads(modules.read_bytes()) if module["path"]]
        for file in files:
            _fetch(repo, file, commit, log)
        # The weights come last, so that a download which failed cannot be opened offline as if it were whole.
        weights = next(filter(None, (_fetch(repo, file, commit, log) for file in _WEIGHTS)), None)
        if not weights:
            raise InputError("bad-model", f"{name} has no weights for PyTorch.", "Name a model that has.")
        if weights.suffix == ".json":
            for file in sorted(set(json.loads(weights.read_bytes())["weight_map"].values())):
                _fetch(repo, file, commit, log)
    return folder


def _download_tokenizer(transformers: Any, repo: str, commit: str, log: Log) -> None:
    """Fetch a tokenizer's files. Transformers would do without any that the Hub fails to serve."""
    for file in _TOKENIZER_FILES:
        _fetch(repo, file, commit, log)
    with suppress(ImportError):
        for file in transformers.AutoTokenizer.from_pretrained(repo, revision=commit).vocab_files_names.values():
            _fetch(repo, file, commit, log)


def _fetch(repo: str, file: str, commit: str, log: Log) -> Path | None:
    """Return one of a repository's files, or None if it has no such file. Offline, the cache is the repository."""
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

    cached = huggingface_hub.try_to_load_from_cache(repo, file, revision=commit)
    if cached is not None or huggingface_hub.is_offline_mode():
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(repo, file, revision=commit, tqdm_class=progress_bar(file, log)))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:  # stands for any other answer, and for none
        cause = error.__cause__ or error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:  # a mirror's, without a reason
            return None
        message = f"The Hub did not say whether {repo} has {file}: {first_line(cause)}."
        fix = "Repeat the command; or set HF_HUB_OFFLINE=1, if all of the model is in this machine's cache."
        raise MaskwrightError("hub-unavailable", message, fix) from None


def progress_bar(file: str, log: Log) -> Any:
    """Return a class with which the Hub's client reports a download to the log."""
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})
            if (self.total or 0) > 1e6:
                log.stage(f"downloading {file} ({units.size(self.total)})", self.total, StageKind.LOADING)

        def update(self, n: float = 1) -> None:
            self.n += n
            log.advance(n)

        # Without these two, Xet counts the bytes on the wire in a second bar.
        def update_transfer(self, _n: float = 1) -> None:
            log.advance(0)

        def set_transfer_postfix_str(self, _text: str, refresh: bool = False) -> None:
            pass

    return Progress


def push(folder: Path, files: list[str], repo: str) -> str:
    """Upload these files of the folder in one commit, to a repository that is private if it is new. Returns its URL."""
    import huggingface_hub

    api = huggingface_hub.HfApi()
    with quiet_transformers(), _pushing(repo):
        url = api.create_repo(repo, private=True, exist_ok=True)
        # transformers.js looks only under onnx/. The Hub stores equal files once.
        graphs = [file for file in files if file.startswith((ONNX, ONNX_INT8))]
        places = {file: file for file in files} | {f"onnx/{file}": file for file in graphs}
        additions = [huggingface_hub.CommitOperationAdd(place, folder / file) for place, file in places.items()]
        # Given several large files at once, the client sends them in threads, which no signal stops.
        for addition in additions:
            api.preupload_lfs_files(url.repo_id, [addition])
        api.create_commit(url.repo_id, additions, commit_message="Upload a model trained with Maskwright")
    return str(url)


def require_login(repo: str) -> None:
    """Refuse, before any work, a push that cannot succeed."""
    import huggingface_hub

    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo):
        raise InputError("bad-setting", f"--push cannot be {repo!r}.", "Name a repository, as OWNER/MODEL.")
    if not huggingface_hub.get_token():
        raise InputError("push-failed", f"Pushing to {repo} needs a token.", "Run `hf auth login`, or set HF_TOKEN.")


@contextmanager
def _pushing(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub and its HTTP client each raise their own
        fix = "Check the name (owner/model), the network and that the token may write, and repeat the command."
        raise MaskwrightError("push-failed", f"Cannot push to {repo}: {first_line(error)}.", fix) from None
