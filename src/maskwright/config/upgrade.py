"""Brings stored settings, from a config file or a checkpoint, up to date."""

from collections.abc import Mapping
from typing import Any

from maskwright.config.catalogue import SETTINGS

# Settings that are gone, and whose stored values are dropped. Only one that changed no result may be listed.
REMOVED: tuple[str, ...] = ("fast.sparse_output", "fast.sparse_last_block", "fast.fused_optimizer")


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings, by dotted key, as this release states them."""
    values = {key: value for key, value in stored.items() if key not in REMOVED}
    if "format" not in values:  # written by hand, so what it leaves out is open
        return values
    # A run may predate a setting that recipes and plans now choose. The default is what it did.
    as_it_ran = {key: setting.default for key, setting in SETTINGS.items() if setting.use.added_later}
    # Here the default is today's, since commands that store no settings read files too.
    if values.get("task") and not values.get("speedup"):
        as_it_ran["convert_annotations"] = False
    return as_it_ran | values
