"""The update that a CUDA graph replays. Without a GPU, these show that it could be captured."""

import signal
from functools import partial

import faults
import pytest
import torch
from helpers import codes, events, losses, weights
from test_losses import CASES, train, write_inputs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from maskwright.config.schema import OptimizerSettings
from maskwright.training import graphed_step
from maskwright.training.optimizer import Optimizers
from maskwright.training.trainer import Trainer

ON_GPU = torch.cuda.is_available()
GRAPH = {"fast.cuda_graph": True}
NO_DROPOUT = {"model.dropout": 0, "model.attention_dropout": 0}
# Each of these waits for the device, or copies from the host.
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "repeat_interleave", "equal", "lift_fresh")


class Kernels(TorchDispatchMode):
    """Records what a graph would keep: each operation, its shapes and constants, and the addresses of older tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.made = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((str(function), [self.describe(each) for each in tree_leaves((args, kwargs))]))
        result = function(*args, **kwargs or {})
        # Holding on to the results keeps their addresses from being used again.
        self.made |= {each.untyped_storage().data_ptr(): each for each in tree_leaves(result) if torch.is_tensor(each)}
        return result

    def describe(self, argument):
        if not isinstance(argument, torch.Tensor):
            return None if isinstance(argument, torch.ScriptObject) else argument
        return argument.shape, argument.untyped_storage().data_ptr() in self.made or argument.data_ptr()


@pytest.fixture
def run_case(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)

    def call(case, name, settings):
        chosen = CASES["roberta"] | {"recipe": "electra"} if case == "electra" else CASES[case]
        train(chosen, name, set=chosen | {"steps": 5, "batch_size": 4, "phases": []} | settings)
        return tmp_path / name

    return call


@pytest.mark.parametrize("case", ["modern", "bert", "albert", "xlm", "electra", "classify", "tag", "answer", "phrases"])
def test_every_step_runs_the_same_kernels_on_the_same_inputs_and_reads_nothing_back(case, run_case, monkeypatch):
    updates = []

    def recorded(update):
        with Kernels() as kernels:
            result = update()
        updates.append(kernels.calls)
        return result

    monkeypatch.setattr(graphed_step, "capture", lambda update, _: partial(recorded, update))
    assert "slow-path" not in codes(run_case(case, "graphed", GRAPH | {"micro_batch": 2}))
    assert len(updates) == 6  # the check, and five steps
    assert all(calls == updates[0] for calls in updates)
    assert not [name for name, _ in updates[0] if any(wait in name for wait in WAITS)]


@pytest.mark.parametrize("case", ["modern", "albert", "electra", "regress"])
def test_it_trains_as_the_plain_step_does(case, run_case):
    settings = NO_DROPOUT | {"steps": 16} | ({"lr": 1e-4} if case == "regress" else {})
    plain = run_case(case, "plain", settings)
    graphed = run_case(case, "graphed", settings | GRAPH)
    assert "slow-path" not in codes(graphed)
    assert [event["step"] for event in events(graphed, "step")] == list(range(1, 17))
    assert losses(graphed) == pytest.approx(losses(plain), rel=0.02 if ON_GPU else 1e-3)


def test_readings_are_fetched_two_steps_later(train, run, monkeypatch):
    step, logged = Trainer.train_step, []

    def watched(*arguments):
        logged.append(len(losses(run)))
        step(*arguments)

    monkeypatch.setattr(Trainer, "train_step", watched)
    train(steps=8, set=GRAPH | {"schedule.shape": "polynomial"})
    assert (logged, len(losses(run))) == ([0, 0, 0, 1, 2, 3, 4, 5], 8)


def keeps_its_result(update, _):
    result = update()
    return lambda: result


def keeps_the_learning_rate(update, _):
    inputs, lr, step = update.args
    return partial(update.func, inputs, lr.clone(), step)


def cannot_capture(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [keeps_its_result, keeps_the_learning_rate, cannot_capture])
def test_a_wrong_graph_gives_way_to_the_plain_step(train, run, tmp_path, monkeypatch, capture):
    monkeypatch.setattr(graphed_step, "capture", capture)
    train(steps=6, set=GRAPH)
    train(out=tmp_path / "plain", steps=6)
    assert codes(run) == {"slow-path"}
    assert losses(run) == pytest.approx(losses(tmp_path / "plain"), abs=0.02 if ON_GPU else 1e-5)


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_step_that_is_skipped_on_the_device_changes_nothing(name, steps_before):
    device = "cuda" if ON_GPU else "cpu"
    model = torch.nn.ModuleDict({"encoder": torch.nn.ModuleDict({"blocks": torch.nn.Linear(6, 4)})}).to(device)
    optimizers = Optimizers(model, OptimizerSettings(name=name))

    def state_after(gradient):
        for weight in model.parameters():
            weight.grad = gradient * torch.randn_like(weight)
        optimizers.step(torch.tensor(0.1, device=device), skip=torch.tensor(gradient, device=device).isnan())
        return [tensor.tolist() for tensor in (*model.parameters(), *optimizers.named_state().values())]

    for _ in range(steps_before):
        state_after(1.0)
    before = [tensor.tolist() for tensor in (*model.parameters(), *optimizers.named_state().values())]
    assert state_after(float("nan")) == before
    assert state_after(1.0) != before


def test_it_rolls_back_stops_and_resumes(start, train, run, tmp_path):
    flags = ["--steps", 20, "--set", "fast.cuda_graph=true"]
    start(*flags, before=partial(faults.signal_at, 8, signal.SIGTERM)).ends(75)
    assert len(losses(run)) == 8
    start(*flags).ends(0)
    train(out=tmp_path / "straight", steps=20, set=GRAPH)
    assert ON_GPU or weights(run) == weights(tmp_path / "straight")
    start(*flags, "--steps", 40, before=partial(faults.wreck_weights_at, 24, float("nan"), 1)).ends(0)
    assert codes(run) == {"non-finite"}
    assert None not in losses(run)


@pytest.mark.parametrize("case", ["modern", "bert", "classify"])
def test_nothing_is_compiled_after_step_3(case, run_case, monkeypatch):
    step, graphs, counts = Trainer.train_step, [], []

    def counted(*arguments):
        step(*arguments)
        counts.append(len(graphs))

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(0) or graph))
    monkeypatch.setattr(Trainer, "train_step", counted)
    run_case(case, "compiled", GRAPH | NO_DROPOUT | {"fast.compile": True, "steps": 10})
    assert 0 < counts[2] == counts[-1]
