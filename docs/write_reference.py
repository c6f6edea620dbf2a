"""Rewrites the settings table at the end of reference.md from the settings' own descriptions."""

import json
from collections.abc import Iterator
from pathlib import Path

from maskwright.config.catalogue import SETTINGS, settings_in
from maskwright.config.schema import Phase

PAGE = Path(__file__).with_name("reference.md")
HEADER = "| Setting | Default | On resume | Meaning |\n|---|---|---|---|\n"


def rows() -> Iterator[str]:
    for key, top in SETTINGS.items():
        for setting in [top, *settings_in(Phase, "phases[].")] if key == "phases" else [top]:
            default = "" if setting.default in (None, []) else f"`{json.dumps(setting.default).replace(chr(34), '')}`"
            change = {"fixed": "", "kept": "free"}.get(setting.use.on_resume, setting.use.on_resume)
            yield f"| `{setting.key}` | {default} | {change} | {setting.description} |\n"


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
