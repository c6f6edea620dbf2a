"""One of the processes that `spawn` starts, as `python -m maskwright.run.worker FOLDER`."""

import os
import pickle
import sys
from pathlib import Path

from maskwright.errors import MaskwrightError
from maskwright.results import Trained
from maskwright.run.launch import launch
from maskwright.run.spawn import GAVE_UP
from maskwright.runtime import host
from maskwright.storage import files


def main(folder: Path) -> None:
    """Run one rank. It exits 0 once it has left an outcome, so that the agent lets the others report theirs."""

    def leave(outcome: Trained | MaskwrightError) -> None:
        files.write_atomically(folder / f"outcome-{os.environ['RANK']:>05}", pickle.dumps(outcome), durable=False)

    def on_fatal(error: MaskwrightError) -> None:
        leave(error)
        (folder / GAVE_UP).touch()

    host.end_with_parent(os.getppid())
    try:
        leave(launch(pickle.loads((folder / "request").read_bytes()), on_fatal))
    except MaskwrightError as error:
        leave(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
