"""Pretrain BERT-family text encoders. `__all__` is the public API; every other module is internal."""

from maskwright.config.schema import Settings
from maskwright.errors import InputError, MaskwrightError, Stopped
from maskwright.events import Finding
from maskwright.health.verdict import Status
from maskwright.version import __version__
from maskwright.workflows.demo import demo
from maskwright.workflows.doctor import doctor
from maskwright.workflows.finetune import finetune
from maskwright.workflows.inspect_run import export, report, status
from maskwright.workflows.migrate import migrate
from maskwright.workflows.predict import predict
from maskwright.workflows.prepare import prepare
from maskwright.workflows.pretrain import pretrain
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
