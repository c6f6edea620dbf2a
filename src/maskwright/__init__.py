"""Pretrain BERT-family text encoders. `__all__` is the public API; every other module is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from maskwright.errors import InputError, MaskwrightError, Stopped
from maskwright.health.verdict import Status
from maskwright.results import (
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
from maskwright.telemetry.events import Finding
from maskwright.version import __version__

if TYPE_CHECKING:
    from maskwright.api.demo import demo
    from maskwright.api.doctor import doctor
    from maskwright.api.finetune import finetune
    from maskwright.api.inspect_run import export, report, status
    from maskwright.api.migrate import migrate
    from maskwright.api.predict import predict
    from maskwright.api.prepare import prepare
    from maskwright.api.pretrain import pretrain
    from maskwright.api.use_model import evaluate, fill
    from maskwright.config.schema import Settings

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
    "demo": "maskwright.api.demo",
    "doctor": "maskwright.api.doctor",
    "finetune": "maskwright.api.finetune",
    "export": "maskwright.api.inspect_run",
    "report": "maskwright.api.inspect_run",
    "status": "maskwright.api.inspect_run",
    "migrate": "maskwright.api.migrate",
    "predict": "maskwright.api.predict",
    "prepare": "maskwright.api.prepare",
    "pretrain": "maskwright.api.pretrain",
    "evaluate": "maskwright.api.use_model",
    "fill": "maskwright.api.use_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'maskwright' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
