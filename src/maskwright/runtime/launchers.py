"""What the launcher's environment variables say about this process's place in the job."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from maskwright.errors import InputError


@dataclass(frozen=True)
class Launch:
    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


# Innermost first: torchrun may run under MPI, and either of them under SLURM. SLURM_NTASKS is no use here,
# because a batch script that never calls srun has it too.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "Open MPI": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "MPICH or Intel MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
ONE_JOB = (
    "Let one launcher start every rank: `srun maskwright ...`, `mpirun -n N maskwright ...`, or on one machine "
    "`srun --ntasks=1 torchrun --nproc-per-node=N -m maskwright ...`."
)


def detect(environment: Mapping[str, str] = os.environ) -> Launch:
    """The innermost launcher; `check` says whether the others agree with it."""
    return next(iter(_present(environment)), Launch())


def check(processes: int | None, environment: Mapping[str, str] = os.environ) -> None:
    inner, *outer = _present(environment) or [Launch()]
    # Each of the outer launcher's tasks may start one torchrun, if those join each other as nodes.
    joined = int(environment.get("GROUP_WORLD_SIZE", inner.size)) if inner.launcher == "torchrun" else inner.size
    for launch in outer:
        if launch.size > joined:
            message = (
                f"{launch.launcher} started {launch.size} tasks, but under {inner.launcher} each thinks it is "
                f"{'alone' if inner.size == 1 else f'in a job of {inner.size}'}: they would train separate models."
            )
            raise InputError("launcher-conflict", message, ONE_JOB)
    if inner.size > 1 and processes and processes not in (inner.local_size, inner.size):
        message = f"{inner.launcher} started {inner.size} ranks, and --processes {processes} asks each for its own job."
        raise InputError("launcher-conflict", message, f"Drop --processes. {ONE_JOB}")
    if not 0 <= inner.rank < inner.size:
        message = f"The variables of {inner.launcher} make this rank {inner.rank} in a job of {inner.size}."
        raise InputError("launcher-conflict", message, ONE_JOB)


def _present(environment: Mapping[str, str]) -> list[Launch]:
    found = []
    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, local_size = (environment.get(name, "") for name in names)
        # srun's PMI plug-in sets PMI_RANK too, without Hydra's local variables.
        set_by_srun = names[0] == "PMI_RANK" and not local_rank and "SLURM_LOCALID" in environment
        if rank.isdigit() and size.isdigit() and not set_by_srun:
            here = _tasks_on_this_node(environment) if launcher == "srun" else int(local_size or 1)
            found.append(Launch(launcher, int(rank), int(size), int(local_rank or 0), here))
    return found


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """From a list such as `8(x3),4`."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, times in entries for _ in range(int(times or 1))]
    node = int(environment.get("SLURM_NODEID", 0))
    return per_node[node] if node < len(per_node) else 1
