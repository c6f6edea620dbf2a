"""The libraries that only some users need."""

import importlib.metadata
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


def missing(extra: str) -> str | None:
    """Return a module of the extra that is not installed, if there is one."""
    return next((module for module in _MODULES[extra] if not importlib.util.find_spec(module)), None)


def require(extra: str, purpose: str) -> None:
    """Refuse, with the command that installs it, if an extra is missing."""
    if module := missing(extra):
        message = f"{purpose} needs {module}, which is not installed."
        raise InputError("missing-extra", message, f"Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """Return a command that names the extra's own packages, and so is right wherever Maskwright itself came from."""
    packages = []
    for distribution in importlib.metadata.distributions(name="maskwright"):
        for requirement in distribution.requires or []:
            package, _, marker = requirement.partition(";")
            if f"extra == '{extra}'" in marker:
                packages.append(f'"{package.strip()}"')
    # A clone that was never installed has no such list.
    return f"pip install {' '.join(dict.fromkeys(packages))}" if packages else f'pip install ".[{extra}]"'
