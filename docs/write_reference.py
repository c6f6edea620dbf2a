"""Rewrites the settings tables at the end of reference.md from the settings' own descriptions."""

import json
from collections.abc import Iterator
from pathlib import Path

from maskwright.config.catalogue import SETTINGS, settings_in
from maskwright.config.schema import Phase

PAGE = Path(__file__).with_name("reference.md")
# Each table's heading, and the `on_resume` of its settings.
TABLES = {"Fixed for a run": ["fixed"], "Can grow on resume": ["can grow"], "Free on resume": ["free", "kept"]}


def rows(on_resume: list[str]) -> Iterator[str]:
    for key, top in SETTINGS.items():
        for setting in [top, *settings_in(Phase, "phases[].")] if key == "phases" else [top]:
            default = "" if setting.default in (None, []) else "=" + json.dumps(setting.default).replace('"', "")
            if setting.use.on_resume in on_resume:
                yield f"| `{setting.key}{default}` | {setting.description} |\n"


def page() -> str:
    prose = PAGE.read_text(encoding="utf-8").partition(f"\n### {next(iter(TABLES))}\n")[0]
    header = "| Setting and default | Meaning |\n|---|---|\n"
    return prose + "".join(f"\n### {title}\n\n{header}{''.join(rows(kinds))}" for title, kinds in TABLES.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
