"""The libraries that only some users need."""

import importlib.util

from maskwright.errors import InputError

# Each extra of pyproject.toml, with the modules that it installs.
_MODULES = {
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "wandb": ("wandb",),
    "mlflow": ("mlflow",),
    "s3": ("s3fs",),
    "gs": ("gcsfs",),
}


def require(extra: str, purpose: str) -> None:
    """Refuse, with the command that installs it, if an extra is missing."""
    for module in _MODULES[extra]:
        if not importlib.util.find_spec(module):
            fix = f'In your clone of Maskwright, run: pip install ".[{extra}]"'
            raise InputError("missing-extra", f"{purpose} needs {module}, which is not installed.", fix)
