"""Fine-tune, adapt, pretrain and ship BERT-family text encoders. Only `__all__` is public."""

import importlib
from typing import TYPE_CHECKING, Any

from maskwright.errors import InputError, MaskwrightError, Stopped
from maskwright.health.verdict import Status
from maskwright.results import (
    Candidate,
    Checkup,
    Comparison,
    Demo,
    Evaluation,
    Exported,
    Filled,
    Guess,
    Migration,
    Predictions,
    Prepared,
    RankCheckup,
    Report,
    Scored,
    Trained,
)
from maskwright.telemetry.events import Finding, Tradeoff
from maskwright.version import __version__

if TYPE_CHECKING:
    from maskwright.api.compare import compare
    from maskwright.api.demo import demo
    from maskwright.api.distill import distill
    from maskwright.api.doctor import doctor
    from maskwright.api.evaluate import evaluate
    from maskwright.api.export import export
    from maskwright.api.fill import fill
    from maskwright.api.finetune import finetune
    from maskwright.api.in_memory import Texts
    from maskwright.api.migrate import migrate
    from maskwright.api.predict import predict
    from maskwright.api.prepare import prepare
    from maskwright.api.pretrain import pretrain
    from maskwright.api.report import report
    from maskwright.api.status import status
    from maskwright.config.schema import Settings
    from maskwright.inference.predictor import Predictor, load

__all__ = [
    "Candidate",
    "Checkup",
    "Comparison",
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
    "Predictor",
    "Prepared",
    "RankCheckup",
    "Report",
    "Scored",
    "Settings",
    "Status",
    "Stopped",
    "Texts",
    "Tradeoff",
    "Trained",
    "__version__",
    "compare",
    "demo",
    "distill",
    "doctor",
    "evaluate",
    "export",
    "fill",
    "finetune",
    "load",
    "migrate",
    "predict",
    "prepare",
    "pretrain",
    "report",
    "status",
]
# Any other name that is imported on first use has a module of its own in `api`.
_MODULES = {
    "Predictor": "inference.predictor",
    "load": "inference.predictor",
    "Settings": "config.schema",
    "Texts": "api.in_memory",
}


def __getattr__(name: str) -> Any:
    """Import a function or a class on first use, so that `status` and `--help` answer at once."""
    if name not in __all__:
        raise AttributeError(f"module 'maskwright' has no attribute {name!r}")
    module = _MODULES.get(name, f"api.{name}")
    return getattr(importlib.import_module(f"maskwright.{module}"), name)


def __dir__() -> list[str]:
    return __all__
