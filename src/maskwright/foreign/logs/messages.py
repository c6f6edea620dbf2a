"""Reads what a log says in words: the error that ended the run, a GPU that went unused, and ranks that never met."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from maskwright import units
from maskwright.telemetry.events import NOTHING_TO_DO, Finding


class _Cause(NamedTuple):
    """A kind of fatal error, known by the words of torch, TensorFlow, NCCL, SLURM or the shell."""

    pattern: str
    code: str
    meaning: str
    fix: str


_ONE_LAUNCHER = "Start one process for each GPU, with one launcher. `maskwright migrate` gives a command that does."
# The first that matches is taken, so causes come before their consequences.
_CAUSES = (
    _Cause(
        r"(?:Error: CUDA|CUDA error:) out of memory|out of memory\. Tried|OutOfMemoryError|ResourceExhaustedError"
        r"|\bMemoryError\b|oom[-_]kill|can't allocate memory",
        "out-of-memory",
        "Memory ran out",
        "Halve the batch on each device, and double the gradient accumulation.",
    ),
    _Cause(r"No space left on device|Disk quota exceeded", "low-disk", "The disk is full", "Keep fewer checkpoints."),
    _Cause(
        r"Minimum loss scale reached|loss scale already at minimum|NanLossDuringTrainingError|Tensor had NaN",
        "non-finite",
        "The loss or the gradient is not finite",
        "Go back to an earlier checkpoint, with a lower learning rate, and bf16 in place of fp16.",
    ),
    _Cause(
        r"(?:unrecognized arguments|not used by the HfArgumentParser|Unknown command line flag)[^\n]{0,80}local.rank",
        "launcher-conflict",
        "The launcher passes the rank by a flag that the program does not take",
        "Start it with torchrun, and have it read LOCAL_RANK from the environment.",
    ),
    _Cause(r"Duplicate GPU detected", "shared-device", "Two ranks took the same GPU", _ONE_LAUNCHER),
    _Cause(
        r"environment variable \w{1,20} expected, but not set|KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE|SLURM_\w{1,30})'"
        r"|[Dd]efault process group (?:has not been|is not) initialized|invalid device ordinal"
        r"|Error: [^\n]{0,200}(?:[Aa]ddress already in use|configured in SLURM)",
        "launcher-conflict",
        "The launcher and the program disagree about the processes",
        _ONE_LAUNCHER,
    ),
    _Cause(
        r"DUE TO (?:TIME LIMIT|PREEMPTION|NODE FAILURE)",
        "killed",
        "The scheduler ended the job",
        "Resume from the last checkpoint.",
    ),
    _Cause(
        r"Watchdog caught collective operation timeout"
        r"|Timed out (?:initializing|waiting|after)[^\n]{0,80}(?:group|clients)",
        "missing-rank",
        "A rank stopped answering, or never joined",
        "Read the other ranks' output for the first error.",
    ),
)
_KILLED = _Cause(
    r"(?m)(?:^|\d |\] ?)Killed(?:$| {2})|SIGKILL|exitcode ?: -9\b",
    "killed",
    "The process was killed outright, most often for want of memory",
    "Load less data into memory, or use a smaller batch.",
)
_CRASH = re.compile(
    r"\b[A-Z]\w{0,60}(?:Error|Exception)(?=: |$)|\.py: error: |Segmentation fault|Bus error|\(core dumped\)"
    r"|Error recorded from training_loop",
    re.MULTILINE,
)
# These only say that something else has failed.
_WRAPPERS = ("ChildFailedError", "CalledProcessError", "ProcessRaisedException", "Error recorded from training_loop")
_LOG_LEVEL = re.compile(
    r"\b(?:(?P<harmless>WARNING|Warning|INFO|[WI]\d{4}|[WI] tensorflow)|ERROR|[EF]\d{4}|Traceback)\b"
)
_IGNORED_EXCEPTION = re.compile(r"Exception ignored in(?s:.{0,2000}?)(?:Error|Exception)\b[^\n]{0,300}")
_LONGEST_QUOTE = 200

_ON_CPU = re.compile(
    r"\bn_gpus?[:=] ?0\b|\b[Dd]evice ?[:=] ?cpu\b(?!:)|GPU available: (?:False|True[^\n,]{0,20}, used: False)"
    r"|Skipping registering GPU devices|failed call to cuInit|CUDA initialization: [^\n]{0,80}|no CUDA-capable device"
    r"|CUDA is not available|Num GPUs Available: +0"
)
_ON_ACCELERATOR = re.compile(r"n_gpus?[:=] ?[1-9]|[Dd]evice ?[:=] ?(?:cuda|xla|mps|xpu)|used: True|Found TPU|found TPU")
_SECONDS_PER_STEP = re.compile(r"(?<![\d.])(\d{1,9}\.\d\d)s/it")
_ALONE = re.compile(r"(?i)world[ _]size {0,10}[:=] ?1\b(?!\.)")
_NOT_DISTRIBUTED = re.compile(r"distributed training: False|hvd\.size\(\) ?[:=] ?1\b")
_LAUNCHED = re.compile(r"(?:nproc[_-]per[_-]node|--ntasks|SLURM_NTASKS|mpirun -np?)[ =:]{1,3}(\d{1,6})")
_LOG_LINE = re.compile(r"\b(?:INFO|WARNING|DEBUG|[IWE]\d{4})\b|\d:\d\d:\d\d|\b(?:bar|batch)_of\d|\*{5} ")
_FINISHED = re.compile(
    r"Ending the experiment|done training in|Training completed\.|training_loop marked as finished"
    r"|after training is done|`Trainer\.fit` stopped"
)


def looks_like_a_log(text: str) -> bool:
    return bool(_LOG_LINE.search(text))


def says_finished(text: str) -> bool:
    return bool(_FINISHED.search(text))


def fatal_error(text: str, when: str, step: int | None) -> Finding | None:
    """Return the error in the text that follows the last loss. `when` says how far the run had come."""
    text = _IGNORED_EXCEPTION.sub("", text)
    for cause in _CAUSES:
        if match := _first_serious(re.finditer(cause.pattern, text)):
            return _explained(cause, match, when, step)
    crash = _first_serious(match for match in _CRASH.finditer(text) if match[0] not in _WRAPPERS)
    if not crash and (match := _first_serious(re.finditer(_KILLED.pattern, text))):
        return _explained(_KILLED, match, when, step)
    crash = crash or _first_serious(_CRASH.finditer(text))
    if not crash:
        return None
    message = f"The run failed {when}: {_quote(crash)}."
    fix = "Mend that error, which is the first; any later ones follow from it."
    return Finding("crashed", "error", message, fix, step)


def _explained(cause: _Cause, match: re.Match[str], when: str, step: int | None) -> Finding:
    return Finding(cause.code, "error", f"{cause.meaning}. The run failed {when}: {_quote(match)}.", cause.fix, step)


def _first_serious(matches: Iterator[re.Match[str]]) -> re.Match[str] | None:
    """Return the first match that is not merely mentioned in a warning."""
    for match in matches:
        _, _, line = match.string[max(0, match.start() - 300) : match.start()].rpartition("\n")
        levels = list(_LOG_LEVEL.finditer(line))
        if not (levels and levels[-1]["harmless"]):
            return match
    return None


def _quote(match: re.Match[str]) -> str:
    """Return the line from a match on."""
    lines = match.string[match.start() : match.start() + _LONGEST_QUOTE].strip().splitlines()
    return " ".join(lines[0].split()).rstrip(".")


def unused_gpu(text: str, matters: bool) -> Finding | None:
    """Report a run on the CPU: as a warning if it still `matters`, or else as a note."""
    signs = list(dict.fromkeys(match[0] for match in _ON_CPU.finditer(text)))
    if not signs or _ON_ACCELERATOR.search(text):
        return None
    message = f"The run is on the CPU, not on a GPU ({', '.join(signs[:2])})"
    if speeds := _SECONDS_PER_STEP.findall(text):
        seconds = float(speeds[-1])
        pace = f"{seconds / 60:.0f} minutes" if seconds >= 120 else units.duration(seconds)
        message += f", at {pace} a step"
    if not matters:
        return Finding("cpu-fallback", "info", f"{message}.", NOTHING_TO_DO)
    fix = (
        "If the machine has a GPU, `maskwright doctor` says why it cannot be used: mostly a CPU build or an old driver."
    )
    return Finding("cpu-fallback", "warning", f"{message}.", fix)


def separate_jobs(text: str) -> Finding | None:
    """Report processes that were launched together but each train alone, from the text before the first loss."""
    _, _, last_attempt = text.rpartition("Traceback")
    alone = max(len(pattern.findall(last_attempt)) for pattern in (_ALONE, _NOT_DISTRIBUTED))
    launched = max(map(int, _LAUNCHED.findall(last_attempt)), default=0)
    if not alone or max(alone, launched) < 2:
        return None
    message = (
        f"{max(alone, launched)} processes were started, but each takes itself for the only one: "
        "they train separate models, probably all on GPU 0."
    )
    return Finding("launcher-conflict", "warning", message, _ONE_LAUNCHER)
