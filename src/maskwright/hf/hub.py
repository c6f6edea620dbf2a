"""The Hugging Face Hub: downloading a model once for all ranks, and pushing an export."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from maskwright import units
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.hf.export_folder import CARD, MODULES, PHRASE_HEAD, SENTENCE_CONFIG, TRANSFORMER_CONFIG
from maskwright.hf.library import loading, locate, quiet_transformers
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.log import Log, StageKind

# In Transformers' order of preference. An index lists the files of a model that has several.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def local_folder(name: str, log: Log, world: ProcessGroup) -> Path:
    """Return the folder that holds a model, which is named by a path, or as `owner/name` or `owner/name@revision`."""
    source = locate(name, "model")
    if Path(source).is_dir():
        return Path(source)
    repo, _, revision = source.partition("@")
    # The Hub turns away a job whose ranks all ask at once.
    folder = world.broadcast_object(_download(name, repo, revision or None, log) if world.is_main else None)
    assert folder
    if world.is_main or _has_weights(folder):
        return folder
    return _download(name, repo, folder.name, log)


def _has_weights(folder: Path) -> bool:
    return any((folder / file).exists() for file in _WEIGHTS)


def _download(name: str, repo: str, revision: str | None, log: Log) -> Path:
    with quiet_transformers() as transformers, loading(name, "model"):
        folder = Path(transformers.utils.cached_file(repo, "config.json", revision=revision)).parent
        commit = folder.name
        weights = next(filter(None, (_fetch(repo, file, commit, log) for file in _WEIGHTS)), None)
        if not weights:
            raise InputError("bad-model", f"{name} has no weights for PyTorch.", "Name a model that has.")
        files = [CARD, PHRASE_HEAD]
        if weights.suffix == ".json":
            files += sorted(set(json.loads(weights.read_bytes())["weight_map"].values()))
        if modules := _fetch(repo, MODULES, commit, log):
            files += [TRANSFORMER_CONFIG, SENTENCE_CONFIG]
            files += [f"{module['path']}/config.json" for module in json.loads(modules.read_bytes()) if module["path"]]
        for file in files:
            _fetch(repo, file, commit, log)
        # Each kind of tokenizer knows its own files. XLM's fetches them, and then fails for want of Moses.
        with suppress(ImportError):
            transformers.AutoTokenizer.from_pretrained(repo, revision=commit)
    return folder


def _fetch(repo: str, file: str, commit: str, log: Log) -> Path | None:
    """Return one of a repository's files, or None if it has no such file."""
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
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

    cached = huggingface_hub.try_to_load_from_cache(repo, file, revision=commit)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(repo, file, revision=commit, tqdm_class=Progress))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError:  # offline
        if file in _WEIGHTS and not huggingface_hub.is_offline_mode():
            raise
        return None


def push(folder: Path, files: list[str], repo: str) -> str:
    """Upload these files of the folder in one commit, to a repository that is private if it is new. Returns its URL."""
    import huggingface_hub

    api = huggingface_hub.HfApi()
    with quiet_transformers(), _pushing(repo):
        url = api.create_repo(repo, private=True, exist_ok=True)
        additions = [huggingface_hub.CommitOperationAdd(file, folder / file) for file in files]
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
