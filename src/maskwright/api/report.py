"""`report`: a run, or several, as one HTML page."""

from pathlib import Path

from maskwright.api.inputs import Paths, path_list
from maskwright.api.status import examine, find_log
from maskwright.errors import InputError
from maskwright.reporting import report as pages
from maskwright.results import Report
from maskwright.storage.files import StrPath


def report(run: Paths, *, out: StrPath | None = None) -> Report:
    """Write the file `out`: by default `report.html` in a run's folder, or `comparison.html` in the first run's."""
    names = path_list(run)
    if not names:
        raise InputError("missing-input", "No run was named.", "Name a run's --out folder.")
    runs = {Path(name): examine(name) for name in names}
    first = find_log(names[0]).parent
    if len(runs) > 1:
        return Report(str(pages.write_several(runs, Path(out).expanduser() if out else first / "comparison.html")))
    return Report(str(pages.write(first, *runs[Path(names[0])], Path(out).expanduser() if out else None)))
