"""Pretrain BERT-family text encoders. `__all__` is the public API; every other module is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from maskwright.errors import InputError, MaskwrightError, Stopped
from maskwright.events import Finding
from maskwright.health.verdict import Status
from maskwright.version import __version__
from maskwright.workflows.results import (
    Checkup,
    Demo,
    Evaluation,
    Exported,
    Filled,
    Guess,
    Migration,
    Predictions,
    Prepared,
    Report,
    Trained,
)

if TYPE_CHECKING:
    from maskwright.config.schema import Settings
    from maskwright.workflows.demo import demo
    from maskwright.workflows.doctor import doctor
    from maskwright.workflows.finetune import finetune
    from maskwright.workflows.inspect_run import export, report, status
    from maskwright.workflows.migrate import migrate
    from maskwright.workflows.predict import predict
    from maskwright.workflows.prepare import prepare
    from maskwright.workflows.pretrain import pretrain
    from maskwright.workflows.use_model import evaluate, fill

__all__ = [
    "Checkup",
    "Demo",
    "Evaluation",
    "Exported",
    "Filled",
    "Finding",
    "Guess",
    "InputError",
    "MaskwrightError",
    "Migration",
    "Predictions",
    "Prepared",
    "Report",
    "Settings",
    "Status",
    "Stopped",
    "Trained",
    "__version__",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "fill",
    "finetune",
    "migrate",
    "predict",
    "prepare",
    "pretrain",
    "report",
    "status",
]
# Loaded on first use, so that `status` and `--help` answer at once.
_MODULES = {
    "Settings": "maskwright.config.schema",
    "demo": "maskwright.workflows.demo",
    "doctor": "maskwright.workflows.doctor",
    "finetune": "maskwright.workflows.finetune",
    "export": "maskwright.workflows.inspect_run",
    "report": "maskwright.workflows.inspect_run",
    "status": "maskwright.workflows.inspect_run",
    "migrate": "maskwright.workflows.migrate",
    "predict": "maskwright.workflows.predict",
    "prepare": "maskwright.workflows.prepare",
    "pretrain": "maskwright.workflows.pretrain",
    "evaluate": "maskwright.workflows.use_model",
    "fill": "maskwright.workflows.use_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'maskwright' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
