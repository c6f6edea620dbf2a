"""Reads what a log says in words: the error that ended the run, a GPU that went unused, and ranks that never met."""

import re

from maskwright import units
from maskwright.telemetry.events import NOTHING_TO_DO, Finding

OVERFLOW_FIX = "Go back to an earlier checkpoint, with a lower learning rate, and bf16 in place of fp16."
_ONE_LAUNCHER = "Start one process for each GPU, with one launcher. `maskwright migrate` gives a command that does."
# These only say that something else has failed.
_WRAPPERS = r"(?:ChildFailedError|CalledProcessError|ProcessRaisedException)(?=: |$)|Error recorded from training_loop"
# Fatal errors, in the words of torch, TensorFlow, NCCL, SLURM or the shell, with their codes and fixes.
# The first that matches is taken, so causes come before their consequences.
_ERRORS = (
    (
        r"(?:Error: CUDA|CUDA error:) out of memory|out of memory\. Tried|OutOfMemoryError|ResourceExhaustedError"
        r"|\bMemoryError\b|oom[-_]kill|can't allocate memory",
        "out-of-memory",
        "Memory ran out: halve the batch on each device, and double the gradient accumulation.",
    ),
    (r"No space left on device|Disk quota exceeded", "low-disk", "Make room on the disk, and keep fewer checkpoints."),
    (r"Minimum loss scale reached|scale already at minimum|NanLossDuring|Tensor had NaN", "non-finite", OVERFLOW_FIX),
    (
        r"(?:unrecognized arguments|not used by the HfArgumentParser|Unknown command line flag)[^\n]{0,80}local.rank",
        "launcher-conflict",
        "The program does not take the launcher's flag for the rank. Use torchrun, and read the variable LOCAL_RANK.",
    ),
    (r"Duplicate GPU detected", "shared-device", _ONE_LAUNCHER),
    (
        r"environment variable \w{1,20} expected, but not set|KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE|SLURM_\w{1,30})'"
        r"|[Dd]efault process group (?:has not been|is not) initialized|invalid device ordinal"
        r"|Error: [^\n]{0,200}(?:[Aa]ddress already in use|configured in SLURM)",
        "launcher-conflict",
        f"The launcher and the program disagree about the processes. {_ONE_LAUNCHER}",
    ),
    (r"DUE TO (?:TIME LIMIT|PREEMPTION|NODE FAILURE)", "killed", "The scheduler ended it: resume from a checkpoint."),
    (
        r"Watchdog caught collective operation timeout"
        r"|Timed out (?:initializing|waiting|after)[^\n]{0,80}(?:group|clients)",
        "missing-rank",
        "A rank stopped answering, or never joined. Read the other ranks' output for the first error.",
    ),
    (
        rf"\b(?!{_WRAPPERS})[A-Z]\w{{0,60}}(?:Error|Exception)(?=: |$)"
        r"|\.py: error: |Segmentation fault|Bus error|\(core dumped\)",
        "crashed",
        "Mend that error, which is the first; any later ones follow from it.",
    ),
    (
        r"(?:^|\d |\] ?)Killed(?:$| {2})|SIGKILL|exitcode ?: -9\b",
        "killed",
        "That is most often for want of memory. Load less data into memory, or use a smaller batch.",
    ),
    (_WRAPPERS, "crashed", "Look for the error that caused this one, in each process's own output."),
)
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
LOG_LINE = re.compile(r"\b(?:INFO|WARNING|DEBUG|[IWE]\d{4})\b|\d:\d\d:\d\d|\b(?:bar|batch)_of\d|\*{5} ")
FINISHED = re.compile(
    r"Ending the experiment|done training in|Training completed\.|training_loop marked as finished"
    r"|after training is done|`Trainer\.fit` stopped"
)


def fatal_error(text: str, when: str, step: int | None) -> Finding | None:
    """Return the error in the text that follows the last loss. `when` says how far the run had come."""
    text = _IGNORED_EXCEPTION.sub("", text)
    for pattern, code, fix in _ERRORS:
        for match in re.finditer(pattern, text, re.MULTILINE):
            start = match.start()
            levels = list(_LOG_LEVEL.finditer(text[max(0, start - 300) : start].rpartition("\n")[2]))
            if not (levels and levels[-1]["harmless"]):  # a warning may merely mention it
                quote = " ".join(text[start : start + _LONGEST_QUOTE].strip().splitlines()[0].split())
                return Finding(code, "error", f"The run failed {when}: {quote.rstrip('.')}.", fix, step)
    return None


def unused_gpu(text: str, matters: bool) -> Finding | None:
    """Report a run on the CPU: as a warning if it still `matters`, or else as a note."""
    signs = list(dict.fromkeys(match[0] for match in _ON_CPU.finditer(text)))
    if not signs or _ON_ACCELERATOR.search(text):
        return None
    message = f"The run is on the CPU, not on a GPU ({', '.join(signs[:2])})"
    if speeds := _SECONDS_PER_STEP.findall(text):
        message += f", at {units.duration(float(speeds[-1]))} a step"
    if not matters:
        return Finding("cpu-fallback", "info", f"{message}.", NOTHING_TO_DO)
    fix = "If the machine has a GPU, `maskwright doctor` says why it is not used: mostly a CPU build or an old driver."
    return Finding("cpu-fallback", "warning", f"{message}.", fix)


def separate_jobs(text: str) -> Finding | None:
    """Report processes that were launched together but each train alone, from the text before the first loss."""
    _, _, last_attempt = text.rpartition("Traceback")
    alone = max(len(pattern.findall(last_attempt)) for pattern in (_ALONE, _NOT_DISTRIBUTED))
    launched = max(map(int, _LAUNCHED.findall(last_attempt)), default=0)
    if not alone or (started := max(alone, launched)) < 2:
        return None
    message = f"Each of {started} processes takes itself for the only one: they train apart, probably all on GPU 0."
    return Finding("launcher-conflict", "warning", message, _ONE_LAUNCHER)
