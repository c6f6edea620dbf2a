"""Faults to plant in a training process, as `Command(..., before=partial(fault, ...))`."""

import ctypes
import errno
import faulthandler
import fcntl
import itertools
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import huggingface_hub.constants
import psutil
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from maskwright.data.corpus import scan, shards, sharing
from maskwright.hf import verify
from maskwright.objectives.language_model import LanguageModel
from maskwright.reporting import report
from maskwright.run import train
from maskwright.runtime import device
from maskwright.storage.buckets import outputs
from maskwright.telemetry import heartbeats
from maskwright.training import graph_check, metrics
from maskwright.training.step import TrainStep
from maskwright.training.trainer import Trainer


def before_each_step(action):
    """The one seam into training: `action(trainer, state)` runs before each step."""
    step = Trainer.train_step

    def patched(trainer, *arguments):
        action(trainer, trainer.state)
        return step(trainer, *arguments)

    Trainer.train_step = patched


def signal_at(step, number):
    before_each_step(lambda _, state: state.step + 1 == step and os.kill(os.getpid(), number))


def slow_steps(seconds):
    before_each_step(lambda *_: time.sleep(seconds))


def slow_first_step(seconds):
    before_each_step(lambda _, state: state.step or time.sleep(seconds))


def hang_at(step):
    before_each_step(lambda _, state: state.step + 1 == step and time.sleep(3600))


def kill_while_saving(nth_file):
    save, calls = safetensors.torch.save_file, itertools.count(1)

    def patched(tensors, path, *rest):
        save(tensors, path, *rest)
        if next(calls) == nth_file:
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    safetensors.torch.save_file = patched


def _in_losses(change):
    losses, now = LanguageModel.losses, {"step": 0}
    before_each_step(lambda _, state: now.update(step=state.step + 1))
    LanguageModel.losses = lambda self, model, rows, candidates: change(
        losses(self, model, rows, candidates), rows, now["step"]
    )


def nan_loss_at(steps):
    _in_losses(lambda losses, _, step: losses * torch.nan if step in steps else losses)


def out_of_memory_from(first_step, rows_that_fit):
    """The allocator's own error, from a request that no machine can meet."""
    _in_losses(
        lambda losses, rows, step: (
            torch.empty(2**58) if step >= first_step and len(rows["ids"]) > rows_that_fit else losses
        )
    )


def onednn_fails(message):
    """At step 5, until the micro-batch is smaller."""

    def fail(losses, rows, step):
        if step == 5 and len(rows["ids"]) > 4:
            raise RuntimeError(message)
        return losses

    _in_losses(fail)


def _use_up_freed_memory():
    """Fill the holes in the heap, which a step could reuse without meeting a limit on the address space."""
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    process = psutil.Process()
    size = process.memory_info().vms
    while process.memory_info().vms <= size:
        libc.malloc(1 << 20)


def squeeze_memory_at(step, spare_bytes):
    """For that one step, the allocator has only this much more to give."""
    # oneDNN allocates for itself, and its failure ("could not create a primitive") names no cause and is not retried.
    torch.backends.mkldnn.enabled = False

    def squeeze(trainer, state):
        now = state.step + 1 == step
        trainer.model.zero_grad()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            share = (torch.cuda.memory_reserved() + spare_bytes) / torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(share if now else 1.0)
        else:
            if now:
                _use_up_freed_memory()
            limit = int(psutil.Process().memory_info().vms + spare_bytes) if now else resource.RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

    before_each_step(squeeze)


def hold_saves_until_step(step):
    """A disk so slow that a save which blocked training would never end."""
    save, reached = safetensors.torch.save_file, threading.Event()
    reached.set()
    before_each_step(lambda _, state: reached.set() if state.step + 1 >= step else reached.clear())
    safetensors.torch.save_file = lambda *arguments: reached.wait() and save(*arguments)


def slow_forward(seconds):
    quick_usage()
    _in_losses(lambda losses, *_: time.sleep(seconds) or losses)


def wreck_weights_at(step, value, times):
    """A value of 0 leaves a model that is finite but dead."""
    left = [times]

    def wreck(trainer, state):
        if left[0] and state.step + 1 >= step:
            for parameter in trainer.model.parameters():
                parameter.data.mul_(value)
            left[0] -= 1

    before_each_step(wreck)


def quick_usage():
    metrics._USAGE_SECONDS = 0.3


def slow_disk(seconds):
    quick_usage()
    batch = LanguageModel.batch
    LanguageModel.batch = lambda *arguments: time.sleep(seconds) or batch(*arguments)


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    os.dup2(writer, 2)


def full_stdout():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def move_run_at(step, run, new_place):
    before_each_step(lambda _, state: state.step + 1 == step and run.rename(new_place))


def in_precision(precision):
    """A device whose best precision is this one."""
    opened = device.open_device
    device.open_device = lambda *arguments: replace(opened(*arguments), precision=precision)


def note_collectives(path, first_step, end_step):
    """Write each collective of these steps on a line, with the bytes that this rank gives it."""

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "c10d":
                own = [each for each in tree_leaves(args) if torch.is_tensor(each)][-1]
                with path.open("a") as file:
                    print(function.__name__.partition("_")[0], own.nbytes, file=file)
            return function(*args, **kwargs or {})

    watching = ExitStack()
    before_each_step(lambda _, state: state.step + 1 == first_step and watching.enter_context(Collectives()))
    before_each_step(lambda _, state: state.step + 1 == end_step and watching.close())


def graph_checked_here(cache):
    """Spares the seconds that a child process takes to load torch."""
    os.environ["MASKWRIGHT_CACHE"] = str(cache)
    graph_check._ask_child = check_graph_in_this_process


def check_graph_in_this_process(job, _context):
    return graph_check.compare(pickle.loads(pickle.dumps(job)))


def note_gradient_memory(path):
    """After each micro-batch, write the size of the memory that holds the first weight's gradient."""
    add = TrainStep._add_gradients

    def noting(step, *arguments, **options):
        result = add(step, *arguments, **options)
        if step.context.log.activity.name == "training":
            with path.open("a") as file:
                print(step.weights[0].grad.untyped_storage().nbytes(), file=file)
        return result

    TrainStep._add_gradients = noting


def eight_gpus():
    device.count = lambda _: 8


def same_gpu():
    opened = device.open_device
    device.open_device = lambda *arguments: replace(opened(*arguments), uuid="GPU-0")


def small_shards(size, kill_after=None):
    shards.SHARD_CHARACTERS, tokenize, done = size, shards.tokenize, []
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    def counted(*arguments):
        tokenize(*arguments)
        done.append(None)
        if len(done) == kill_after:
            os.kill(os.getpid(), signal.SIGKILL)

    shards.tokenize = counted


def without_extras():
    sys.modules.update(onnxruntime=None, wandb=None)


def all_of(*faults):
    for fault in faults:
        fault()


def small_parts(size, noted):
    """Also writes the name of each file that is tokenized on a line of `noted`."""
    sharing.PART_BYTES, shards.SHARD_CHARACTERS, scan.SAMPLE_CHARACTERS, read = size, 3000, 20_000, shards.read

    def noting(source, *rest):
        with noted.open("a") as file:
            print(source.path.name, file=file)
        return read(source, *rest)

    shards.read = noting


def on_host(name, clock_offset=0):
    socket.gethostname, now = (lambda: name), time.time
    time.time = lambda: now() + clock_offset


def without_flock(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    fcntl.flock = refuse


def hung_mount_at(step):
    """From this step on, whatever touches the run's folder waits for ever."""

    def hang(trainer, state):
        if state.step + 1 == step:
            heartbeats.write = heartbeats.read = faulthandler.dump_traceback = lambda *_: time.sleep(3600)
            trainer.context.log.listeners.insert(0, lambda _: time.sleep(3600))

    before_each_step(hang)


def device_memory(size):
    opened = device.open_device
    device.open_device = lambda *arguments: replace(opened(*arguments), memory=size)


def other_torch_version():
    torch.__version__ = "2.9.1"


def failing_uploads():
    def refuse(_):
        raise PermissionError("The token has expired")

    outputs.Mirror.push, outputs._RETRY_SECONDS = refuse, 0.1


def _held(function, gate):
    """Makes the file `gate`, and calls the function once that is deleted."""

    def call(*arguments):
        gate.touch()
        while gate.exists():
            with suppress(Exception):  # as torch's ONNX exporter does, to try another way
                time.sleep(0.01)
        return function(*arguments)

    return call


def hold_export(gate):
    verify.difference = _held(verify.difference, gate)


def hold_planning(gate):
    train.make_plan = _held(train.make_plan, gate)


def signal_in_report(number):
    write = report.write
    report.write = lambda *arguments: signal.raise_signal(number) or write(*arguments)


def full_disk():
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    safetensors.torch.save_file = refuse


def hub_at(address):
    """Points the Hub's client at a stand-in on loopback, which offline mode would keep it from too."""
    huggingface_hub.constants.ENDPOINT, huggingface_hub.constants.HF_HUB_OFFLINE = address, False


def note_contacts(path):
    """Notes each attempt to reach a host. Offline mode is off, as it is for users."""

    def note(event, arguments):
        if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
            with path.open("a") as file:
                print(arguments, file=file)
            raise ConnectionRefusedError

    huggingface_hub.constants.HF_HUB_OFFLINE = False
    sys.addaudithook(note)
