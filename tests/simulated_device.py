"""A second device, `sim`, that computes on the CPU and keeps to CUDA's rules for placing tensors and for graphs.

It says nothing of autocast, kernels, streams, NCCL or a real capture. Registering it cannot be undone, and uses a
private function of torch, so `install` is for a process of its own.
"""

import contextlib
import traceback
from pathlib import Path

import faults
import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from maskwright.objectives.language_model import LanguageModel
from maskwright.run import train
from maskwright.runtime import device
from maskwright.training import fast_paths, graphs

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.repeat_interleave)


class State:
    # Each fault is a line there.
    report: Path
    # Within a graph: its operations so far, and the tensors that they made, which must not share an address.
    kernels = None
    made = None


def note(what):
    ours = [frame for frame in traceback.extract_stack() if "/maskwright/" in frame.filename]
    with State.report.open("a") as file:
        print(what, f"at {Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "going backward", file=file)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=torch.device("sim", 0), **layout)
        tensor.on_host = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("A tensor on a device cannot be an array.")

    def __repr__(self):
        return f"OnDevice({self.on_host})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


class Everywhere(TorchDispatchMode):
    """Also catches the operations that make a first tensor on the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


def run(function, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    target = kwargs.get("device") and torch.device(kwargs["device"]).type
    if not (target == "sim" or any(isinstance(each, OnDevice) for each in tensors)):
        return function(*args, **kwargs)
    check(function, args, tensors, target)
    if State.kernels is not None:
        State.kernels.append((function, list(map(describe, leaves))))

    def on_host(each):
        return each.on_host if isinstance(each, OnDevice) else each

    options = tree_map(on_host, kwargs) | ({"device": "cpu"} if target else {})
    result = function(*tree_map(on_host, args), **options)
    if State.made is not None:
        inputs = {address(on_host(each)) for each in tensors}
        State.made |= {
            address(each): each for each in tree_leaves(result) if torch.is_tensor(each) and address(each) not in inputs
        }
    goes_to_host = target == "cpu" or (function is aten.copy_.default and not isinstance(args[0], OnDevice))
    if goes_to_host or result is None:
        return result
    if function._schema.name.endswith("_") and torch.Tag.inplace_view not in function.tags:
        return args[0]
    wrapped = tree_map(lambda each: OnDevice(each) if torch.is_tensor(each) else each, result)
    return return_and_correct_aliasing(function, args, kwargs, wrapped)


def check(function, args, tensors, target):
    operation = function.overloadpacket
    on_device = [each for each in tensors if isinstance(each, OnDevice)]
    # CUDA takes a single number from the host.
    on_host = [each for each in tensors if not isinstance(each, OnDevice) and each.ndim]
    if operation in (aten.copy_, aten._to_copy):
        crosses = len(on_device) < len(tensors) or target == "cpu"
    elif operation in INDEXING and isinstance(args[0], OnDevice):
        crosses = on_host or any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        crosses = operation in WAITS
        if on_host and on_device:
            note(f"stray tensor in {function}")
    if crosses and State.kernels is not None:
        note(f"wait or host copy in a graph: {function}")
    if any(each.dtype == torch.float64 for each in on_device):
        note(f"float64 in {function}")
    if operation is aten._fused_adamw_ and any(
        len({t.stride() for t in group}) > 1 for group in zip(*args[:4], strict=True)
    ):
        note("unequal strides in fused AdamW")


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def describe(argument):
    """What a graph would keep: a constant's value, and the shape of a tensor with the address of an older one."""
    if isinstance(argument, OnDevice):
        return argument.shape, address(argument.on_host) in State.made or argument.on_host.data_ptr()
    return argument.tolist() if torch.is_tensor(argument) else argument


def capture(update, _pool):
    """Each replay runs the update again, which must then do exactly what it did when it was captured."""

    def recorded():
        State.kernels, State.made = [], {}
        try:
            return update(), State.kernels
        finally:
            State.kernels = State.made = None

    _, captured = recorded()

    def replay():
        result, kernels = recorded()
        if repr(kernels) != repr(captured):  # in which NaN equals itself
            note("a replay differs from its capture")
        return result

    return replay


class Backend(backend_registration._DummyBackendModule):
    _initialized = True

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, _device=0):
        return torch.get_rng_state()

    def set_rng_state(self, state, _device=0):
        torch.set_rng_state(state)

    def device(self, _device):
        return contextlib.nullcontext()


def install(report):
    """Make this process train on the device as on a fast GPU, and write each fault that it finds to the file."""
    backend_registration._setup_privateuseone_for_python_backend(rename="sim", backend_module=Backend())
    report.touch()
    State.report = report
    device.open_device = lambda *_: device.Device(torch.device("sim", 0), "sim", "fp32", 8 << 30)
    device.Device.matmul_rate = 1e13
    fast_paths.GRAPH_DEVICES = ("sim",)
    fast_paths._SECONDS_THAT_REPAY_A_CHILD = 0
    graphs.capture = capture
    faults.graph_checked_here(report.with_name("cache"))
    train._export = lambda *_: None  # which is on the host
    Everywhere().__enter__()


def stray(losses, _):
    return losses + torch.zeros(len(losses))


def wait(losses, _):
    return losses * (float(losses.detach()[0]) != 0)


def host_copy(losses, _):
    return losses + torch.zeros(len(losses)).to(losses.device)


def changing_constant(losses, calls):
    calls.append(None)
    return losses + 1e-9 * len(calls)


def plant(change):
    """Pass the losses through one of the four faults above."""
    original, calls = LanguageModel.losses, []
    LanguageModel.losses = lambda *arguments: change(original(*arguments), calls)
