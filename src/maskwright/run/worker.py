"""One process per local device, each run as `python -m maskwright.run.worker FOLDER`.

The workers get the request, and leave their outcomes, in a temporary folder that only this user can open.
"""

import os
import pickle
import signal
import sys
from pathlib import Path

from maskwright.errors import MaskwrightError
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.session import Session
from maskwright.runtime import host
from maskwright.storage import files

_MODULE = "maskwright.run.worker"


def run_workers(request: RunRequest, processes: int, session: Session) -> Trained:
    """Run the request in this many processes. Returns rank 0's result, or raises the error that caused the others."""
    from maskwright.runtime import spawn

    session.log.stage(f"starting {processes} processes")
    session.log.speaks = False
    with files.temporary_folder() as folder:
        (folder / "request").write_bytes(pickle.dumps(request))
        exit_codes = spawn.run(_MODULE, folder, processes, session.stop)
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("outcome-*"))]
    if errors := [outcome for outcome in outcomes if isinstance(outcome, MaskwrightError)]:
        cause = min(errors, key=lambda error: (error.told_elsewhere, error.code == "missing-rank"))
        cause.told_elsewhere = False
        raise cause
    if outcomes and 0 not in exit_codes:
        result: Trained = outcomes[0]
        return result
    session.stop.check("starting")
    endings = "; ".join(f"rank {rank}: {_ending(code)}" for rank, code in exit_codes.items())
    raise MaskwrightError("killed", f"The job's processes ended early ({endings}).", "Repeat the command to resume.")


def _ending(exit_code: int) -> str:
    return signal.Signals(-exit_code).name if exit_code < 0 else f"exit {exit_code}"


def main(folder: Path) -> None:
    """Run one rank. It exits 0 once it has left an outcome, so that the agent lets the others report theirs."""
    from maskwright.run.launch import launch

    def leave(outcome: Trained | MaskwrightError) -> None:
        files.write_atomically(folder / f"outcome-{os.environ['RANK']:>05}", pickle.dumps(outcome), durable=False)

    def on_fatal(error: MaskwrightError) -> None:
        from maskwright.runtime.spawn import GAVE_UP

        leave(error)
        (folder / GAVE_UP).touch()

    host.end_with_parent(os.getppid())
    try:
        leave(launch(pickle.loads((folder / "request").read_bytes()), on_fatal))
    except MaskwrightError as error:
        leave(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
