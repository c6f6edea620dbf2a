"""Tries a CUDA graph in a child process, `python -m maskwright.training.graph_check FOLDER`, and remembers the answer.

A capture that fails can leave a process unable to use its GPU, so the run itself never makes the first one. The child
gets its job, and leaves its answer, in a temporary folder that only this user can open.
"""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from maskwright.model.init import init_weights
from maskwright.runtime import device, host
from maskwright.runtime.context import RunContext
from maskwright.runtime.process_group import ProcessGroup
from maskwright.runtime.signals import StopFlag
from maskwright.storage import files
from maskwright.telemetry.log import Log
from maskwright.training import verify
from maskwright.training.coupled_step import train_step_for
from maskwright.training.objective import Batch, Objective
from maskwright.training.parallelize import Execution
from maskwright.version import __version__

_COMMAND = [sys.executable, "-m", "maskwright.training.graph_check"]
# Enough to compile a large model again, should the compiler's cache be off.
_MOST_SECONDS = 300


@dataclass(frozen=True)
class Job:
    # Without its data.
    objective: Objective
    # Without the graph.
    execution: Execution
    batches: list[Batch]
    device: device.Device

    @property
    def answer_file(self) -> Path:
        """Where the answer is kept for this model, these shapes, this torch and this device."""
        settings = self.objective.settings
        first = self.batches[0]
        facts = [
            [__version__, torch.__version__, torch.version.cuda, self.device.name, self.device.precision],
            [type(self.objective).__name__, list(self.objective.loss_weights), len(self.objective.labels)],
            [settings.model.model_dump(), settings.optimizer.model_dump(), settings.embedding.pooling],
            [settings.freeze_words, settings.batch_size, settings.seq_len, sorted([*first.rows, *first.candidates])],
            asdict(self.execution),
        ]
        return files.cache_folder() / "graphs" / f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]}.json"


class Answer(NamedTuple):
    # None if the graph trains as the plain step does.
    problem: str | None
    # Whether it would be the same another time, as that of a device without free memory would not.
    lasts: bool = True


def remembered(job: Job) -> Answer | None:
    with suppress(OSError, ValueError, TypeError):
        return Answer(**json.loads(job.answer_file.read_text()))
    return None


def ask(job: Job, context: RunContext) -> Answer:
    context.stage("trying a CUDA graph in another process")
    context.device.release_cache()
    answer = _ask_child(job, context)
    if answer.lasts:
        with suppress(OSError):  # then the next run asks again
            job.answer_file.parent.mkdir(parents=True, exist_ok=True)
            files.write_atomically(job.answer_file, json.dumps(answer._asdict()), durable=False)
    return answer


def _ask_child(job: Job, context: RunContext) -> Answer:
    with files.temporary_folder() as folder, (folder / "output").open("wb") as output:
        (folder / "job").write_bytes(pickle.dumps(job))
        deadline = time.monotonic() + _MOST_SECONDS
        with subprocess.Popen([*_COMMAND, folder], stdin=subprocess.DEVNULL, stdout=output, stderr=output) as child:
            try:
                while child.poll() is None and not (folder / "answer").exists():
                    if time.monotonic() > deadline:
                        return Answer(f"its trial had not ended after {_MOST_SECONDS} seconds", lasts=False)
                    context.advance()
                    time.sleep(0.05)
            finally:
                child.kill()
        context.check_stop()  # a signal to the whole job reaches the child too
        if (folder / "answer").exists():
            return Answer(**json.loads((folder / "answer").read_text()))
        last_words = (folder / "output").read_text(errors="replace").strip().splitlines()[-1:]
        return Answer(": ".join([f"its trial ended with status {child.returncode}", *last_words])[:200], lasts=False)


def compare(job: Job) -> Answer:
    """Train a new model on the job's batches, with a graph and without."""
    settings = job.objective.settings
    world = ProcessGroup()
    opened = replace(device.open_device(job.device.kind, settings, world), precision=job.device.precision)
    model = job.objective.build_model()
    init_weights(model)
    train_step = train_step_for(model, job.objective, RunContext(world, Log(), StopFlag(), opened), sharded=False)
    train_step.set_execution(job.execution)
    problem = verify.switch_if_same(train_step, replace(job.execution, graphed=True), job.batches)
    problem = train_step.graph_failure or problem
    return Answer(problem, lasts="out of memory" not in (problem or ""))


def main(folder: Path) -> None:
    host.end_with_parent(os.getppid())
    answer = compare(pickle.loads((folder / "job").read_bytes()))
    files.write_atomically(folder / "answer", json.dumps(answer._asdict()), durable=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
