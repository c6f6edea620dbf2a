"""Reads this process's rank and the world size from the launcher's environment variables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from maskwright.errors import InputError


@dataclass(frozen=True)
class Launch:
    """This process's place in the job, according to one launcher."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # The host and port of rank 0, where no variable gives them.
    address: tuple[str, int] | None = None


class _Variables(NamedTuple):
    """The names of the environment variables that one launcher sets."""

    rank: str
    size: str
    local_rank: str
    local_size: str


# Innermost first: torchrun may run under MPI, and either of them under SLURM. SLURM_NTASKS is no use here,
# because a batch script that never calls srun has it too.
_VARIABLES = {
    "torchrun": _Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "horovodrun": _Variables("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "Open MPI": _Variables(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    "MPICH or Intel MPI": _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", local_size=""),
}
ONE_JOB = (
    "Let one launcher start every rank: `srun maskwright ...`, `mpirun -n N maskwright ...`, or on one machine "
    "`srun --ntasks=1 torchrun --nproc-per-node=N -m maskwright ...`."
)


def detect(environment: Mapping[str, str] = os.environ) -> Launch:
    """Return this process's place under the innermost launcher; `check` says whether the others agree."""
    launches = _launches(environment)
    return launches[0] if launches else Launch()


def check(processes: int | None, environment: Mapping[str, str] = os.environ) -> None:
    """Raise an InputError if the launchers and `--processes` do not describe one job."""
    inner, *outer = _launches(environment) or [Launch()]
    # Each of the outer launcher's tasks may start one torchrun, if those join each other as nodes.
    joined = inner.size
    if inner.launcher == "torchrun":
        joined = int(environment.get("GROUP_WORLD_SIZE") or inner.size)
    for launch in outer:
        if launch.size > joined:
            belief = "alone" if inner.size == 1 else f"in a job of {inner.size}"
            message = (
                f"{launch.launcher} started {launch.size} tasks, but under {inner.launcher} each thinks it is "
                f"{belief}: they would train separate models."
            )
            raise InputError("launcher-conflict", message, ONE_JOB)
    if inner.size > 1 and processes and processes not in (inner.local_size, inner.size):
        message = f"{inner.launcher} started {inner.size} ranks, and --processes {processes} asks each for its own job."
        raise InputError("launcher-conflict", message, f"Drop --processes. {ONE_JOB}")
    if not 0 <= inner.rank < inner.size:
        message = f"The variables of {inner.launcher} make this rank {inner.rank} in a job of {inner.size}."
        raise InputError("launcher-conflict", message, ONE_JOB)


def _launches(environment: Mapping[str, str]) -> list[Launch]:
    """Return this process's place under each launcher whose variables are set, innermost first."""
    found = []
    for launcher, names in _VARIABLES.items():
        rank = environment.get(names.rank, "")
        size = environment.get(names.size, "")
        local_rank = environment.get(names.local_rank, "")
        # srun's PMI plug-in sets PMI_RANK too, without Hydra's local variables.
        set_by_srun = names.rank == "PMI_RANK" and not local_rank and "SLURM_LOCALID" in environment
        if set_by_srun or not (rank.isdigit() and size.isdigit()):
            continue
        if launcher == "srun":
            local_size = _tasks_on_this_node(environment)
        else:
            local_size = int(environment.get(names.local_size) or 1)
        found.append(Launch(launcher, int(rank), int(size), int(local_rank or 0), local_size))
    return found


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """Return the number of srun's tasks on this node, from a list such as `8(x3),4`: three nodes of 8, one of 4."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = []
    for tasks, repeats in entries:
        per_node += [int(tasks)] * int(repeats or 1)
    node = int(environment.get("SLURM_NODEID") or 0)
    return per_node[node] if node < len(per_node) else 1
