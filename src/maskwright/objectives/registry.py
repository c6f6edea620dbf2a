"""Chooses a run's objective."""

import pkgutil

from maskwright.config import tasks
from maskwright.config.schema import Settings
from maskwright.objectives.contrastive import Crops, Pairs
from maskwright.objectives.electra import Electra
from maskwright.objectives.language_model import LanguageModel
from maskwright.objectives.sentibert import SentiBert
from maskwright.objectives.supervised import Supervised

_Pretraining = type[LanguageModel | Crops | SentiBert]
# By a name among `objective.names`. All others are `LanguageModel`'s.
_PRETRAINING: dict[str, _Pretraining] = {"phrases": SentiBert, "contrastive": Crops, "rtd": Electra}


def for_pretraining(settings: Settings) -> _Pretraining:
    return next((kind for name, kind in _PRETRAINING.items() if name in settings.objective.names), LanguageModel)


def for_task(name: str | None) -> type[Supervised | Pairs]:
    _, place = tasks.task_and_objective(name)
    objective: type[Supervised | Pairs] = pkgutil.resolve_name(place)
    return objective
