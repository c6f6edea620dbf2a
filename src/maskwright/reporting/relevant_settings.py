"""Picks the settings that had a part in a run, out of all that it stored."""

from typing import Any

from maskwright.config.catalogue import in_effect
from maskwright.config.request import flatten
from maskwright.telemetry.events import Start


def of_run(start: Start) -> dict[str, Any]:
    """Return the settings that have a value and an effect, by dotted name."""
    settings = in_effect(start.command, flatten(start.settings))
    return {key: value for key, value in settings.items() if key not in ("format", "model.stock_config")}
