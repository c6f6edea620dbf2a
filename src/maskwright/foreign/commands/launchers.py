"""Reads what stood before an old command's program: variables, SLURM, MPI, and torch's launchers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

# From one of these on, the words are dropped: Maskwright starts one process for each GPU itself.
_REPLACED = re.compile(r"(.*/)?(python[\d.]*|bash|sh|torchrun|accelerate|deepspeed|horovodrun|uv|poetry)")
_STARTS_TASKS = re.compile(r"\b(srun|mpirun|mpiexec|horovodrun)\b")


@dataclass(frozen=True)
class Launcher:
    # The words that stay in front of the new command.
    prefix: list[str]
    # None where the command does not say.
    processes: int | None
    visible_gpus: int | None
    notes: list[str]


def read(words: Sequence[str], batch_options: Sequence[str]) -> Launcher:
    """Return the launcher in these words. `srun` takes the counts that it is not given from the `#SBATCH` options."""
    line = " ".join([*words, *batch_options] if "srun" in words else words)
    notes = []

    def count(flags: str) -> int:
        found = re.search(rf"(?:^| )({flags})(?:[= ]?(\d+)|[= ](\$\S+))", line)
        if found and found[3]:
            notes.append(f"{found[1]} is {found[3]}, which counts as 1 here. Write it out to get the right batch size.")
        return int(found[2] or 0) if found else 0

    tasks = 0
    if _STARTS_TASKS.search(line):
        tasks = count("--ntasks|-np|-n") or max(1, count("--nodes|-N")) * max(1, count("--ntasks-per-node"))
    nodes = max(1, count("--nnodes|--num_nodes"))
    per_node = count("--nproc[_-]per[_-]node|--num_gpus|--num_cores")
    processes = count("--num_processes") or max(tasks, nodes) * max(1, per_node)
    if nodes > 1:
        notes.append(f"The old job had {nodes} nodes: start this as the manual's page on clusters shows.")
    elif processes > max(1, tasks):
        notes.append("The torch launcher is not needed on one machine: every GPU is used.")
    kept = list(takewhile(lambda word: not _REPLACED.fullmatch(word), words))
    gpus = re.search(r"CUDA_VISIBLE_DEVICES=(\d[\d,]*)", line)
    return Launcher(
        prefix=["env", *kept] if kept and "=" in kept[0] else kept,
        processes=processes if processes > 1 or per_node else None,
        visible_gpus=len(gpus[1].strip(",").split(",")) if gpus else None,
        notes=notes,
    )
