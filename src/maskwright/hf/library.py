"""Access to the Transformers library, without its warnings and progress bars."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.storage.buckets import inputs, remote
from maskwright.telemetry.log import Log

_FIXES = {
    "model": "Name a run, a Transformers folder, or a Hub model that this machine can reach.",
    "tokenizer": "Name a kind to train (wordpiece, bpe, unigram), a file, a folder or a Hub model.",
}
_LOGIN = "For a gated or private one, accept its terms on the Hub, and run `hf auth login` or set HF_TOKEN."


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
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", name) and path.suffix not in (
        ".txt",
        ".json",
        ".model",
    )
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
