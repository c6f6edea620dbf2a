"""Sends a run's events to one tracker: `python -m maskwright.reporting.tracker_clients NAME RUN OFFSET`.

Each client takes its project, address and login from its own environment variables. docs/privacy.md lists all that
is sent.
"""

import hashlib
import importlib
import itertools
import math
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskwright.config.catalogue import in_effect
from maskwright.config.request import flatten
from maskwright.errors import first_line
from maskwright.reporting.trackers import scalars_of
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End, Eval, Event, Start, Step, Usage, decode

_POLL_SECONDS = 1.0
_BLOCK_BYTES = 1 << 20
# Settings that may name files.
_PATHS = ("text", "valid", "unlabelled", "from", "tokenizer", "add_words", "objective.lexicon")
# Left alone, its client sends the git remote, the command, the host, the user, the packages and the console.
_WANDB_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "docker": "",
    "host": "",
    "program": "maskwright",
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
_DEFAULT_VARIABLES = {
    # Both clients would otherwise report to their makers.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # by default it would retry for minutes
    "WANDB_PROJECT": "maskwright",
}
Blocks = Iterator[list[Event]]


def to_wandb(run: Path, settings: dict[str, Any], blocks: Blocks) -> None:
    import wandb

    os.environ.setdefault("WANDB_DIR", str(run))
    os.environ.setdefault("WANDB_NAME", run.name)
    client = wandb.init(
        id=_identity(run), resume="allow", config=settings, allow_val_change=True, settings=_WANDB_SETTINGS
    )
    # Its own steps cannot go back, as ours do on resuming.
    client.define_metric("*", step_metric="train/step")
    failed = True
    for event in itertools.chain.from_iterable(blocks):
        if isinstance(event, Step | Eval | Usage):
            client.log({"train/step": event.step, **scalars_of(event)})
        elif isinstance(event, End):
            failed = event.state == "failed"
    client.finish(exit_code=int(failed))


def to_mlflow(run: Path, settings: dict[str, Any], blocks: Blocks) -> None:
    import mlflow
    from mlflow.entities import Metric, Param

    # Unlike `mlflow.start_run`, the client adds no tags for the user, the script's path and the git remote.
    client = mlflow.MlflowClient()
    experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
    if not experiment:
        experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "maskwright")).experiment_id
    identity = _identity(run)
    if earlier := client.search_runs([experiment], f"tags.maskwright_run = '{identity}'"):
        run_id = earlier[0].info.run_id
        client.update_run(run_id, "RUNNING")
    else:
        run_id = client.create_run(experiment, tags={"maskwright_run": identity}, run_name=run.name).info.run_id
        client.log_batch(run_id, params=[Param(key, str(value)) for key, value in settings.items()])
    status = "KILLED"
    for events in blocks:
        metrics = []
        for event in events:
            if isinstance(event, Step | Eval | Usage):
                finite = {tag: value for tag, value in scalars_of(event).items() if math.isfinite(value)}
                metrics += [Metric(tag, value, int(1000 * event.time), event.step) for tag, value in finite.items()]
            elif isinstance(event, End):
                status = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}[event.state]
        client.log_batch(run_id, metrics)
    client.set_terminated(run_id, status)


def _identity(run: Path) -> str:
    """Return a name that a run keeps when it is resumed or moved: a hash of its first event, which has a time."""
    with (run / jsonl.NAME).open("rb") as file:
        return hashlib.sha256(file.readline()).hexdigest()[:16]


def _shareable(start: Start) -> dict[str, Any]:
    settings = {key: value for key, value in in_effect(flatten(start.settings)).items() if key not in _PATHS}
    return settings | ({"base_model": start.base_model} if start.base_model else {})


def _follow(path: Path, offset: int) -> Blocks:
    """Yield the events from an offset on as they are written, until standard input closes."""
    closed = threading.Event()
    # On Windows, loading NumPy or starting a process waits for a pending read of standard input itself.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait_for_the_end() -> None:
        os.read(pipe, 1)
        closed.set()

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    with path.open("rb") as file:
        while True:
            was_closed = closed.is_set()
            file.seek(offset)
            whole_lines = [line for line in file.readlines(_BLOCK_BYTES) if line.endswith(b"\n")]
            offset += sum(map(len, whole_lines))
            if whole_lines:
                yield [event for line in whole_lines if (event := decode(line))]
            elif was_closed:
                return
            closed.wait(_POLL_SECONDS)


def main(name: str, run: Path, offset: int) -> None:
    for variable, value in _DEFAULT_VARIABLES.items():
        os.environ.setdefault(variable, value)
    importlib.import_module(name)  # before any thread reads
    blocks = _follow(run / jsonl.NAME, offset)
    read = []
    for events in blocks:
        read.append(events)
        if start := next((event for event in events if isinstance(event, Start)), None):
            send = to_wandb if name == "wandb" else to_mlflow
            send(run, _shareable(start), itertools.chain(read, blocks))


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]).resolve(), int(sys.argv[3]))
    except Exception as error:  # the last line of output is quoted in the finding
        print(first_line(error), file=sys.stderr, flush=True)
        os._exit(1)
