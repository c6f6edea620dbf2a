"""`report`: a run as one HTML page."""

from maskwright.api.status import examine, find_log
from maskwright.files import StrPath
from maskwright.reporting.report import write
from maskwright.results import Report


def report(run: StrPath) -> Report:
    """Write `report.html` in the run's folder."""
    history, status = examine(run)
    return Report(str(write(find_log(run).parent, history, status)))
