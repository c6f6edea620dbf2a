"""`migrate`: an old trainer's command line as Maskwright's."""

from collections.abc import Sequence

from maskwright.errors import InputError, first_line
from maskwright.foreign.commands import translate
from maskwright.results import Migration


def migrate(command: str | Sequence[str]) -> Migration:
    """Translate another trainer's command line. Every flag is translated or gets a note."""
    try:
        return Migration(*translate.translate([command] if isinstance(command, str) else command))
    except (ValueError, OverflowError) as error:
        raise InputError(
            "bad-input", f"Cannot read that command: {first_line(error)}.", "Check its quotes and numbers."
        ) from None
