"""Rewrites the settings table at the end of reference.md from the settings' own descriptions."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from maskwright.config.schema import BUDGET, EXECUTION, Phase, Settings

PAGE = Path(__file__).with_name("reference.md")
HEADER = "| Setting | Default | On resume | Meaning |\n|---|---|---|---|\n"


def rows(group: BaseModel, prefix: str = "") -> Iterator[str]:
    for name, field in type(group).model_fields.items():
        key, value = prefix + (field.alias or name), getattr(group, name)
        if isinstance(value, BaseModel):
            yield from rows(value, f"{key}.")
            continue
        default = "" if value in (None, []) else f"`{json.dumps(value).replace(chr(34), '')}`"
        change = "can grow" if key in BUDGET else "free" if key in EXECUTION else ""
        yield f"| `{key}` | {default} | {change} | {' '.join(str(field.description).split())} |\n"
        if key == "phases":
            yield from rows(Phase(), "phases[].")


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows(Settings()))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
