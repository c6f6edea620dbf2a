"""One rank of `--processes N`, run as `python -m maskwright.run.worker FOLDER`."""

import os
import pickle
import sys
from pathlib import Path

from maskwright import files
from maskwright.errors import MaskwrightError
from maskwright.results import Trained
from maskwright.run import launch
from maskwright.run.session import last_words
from maskwright.runtime import host


def main(folder: Path) -> None:
    """Exits 0 once it has left an outcome, so that the agent does not end ranks that are still reporting theirs."""

    def leave(outcome: Trained | MaskwrightError) -> None:
        files.write_atomically(folder / f"outcome-{os.environ['RANK']:>05}", pickle.dumps(outcome), durable=False)

    def give_up(error: MaskwrightError) -> None:
        from maskwright.runtime.spawn import GAVE_UP

        leave(error)
        (folder / GAVE_UP).touch()

    host.end_with_parent(os.getppid())
    last_words.append(give_up)
    try:
        leave(launch.train(pickle.loads((folder / "job").read_bytes())))
    except MaskwrightError as error:
        leave(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
