"""The update that a CUDA graph replays. Without a GPU it runs without the capture."""

import signal
import sys
from functools import partial

import faults
import pytest
import torch
from helpers import codes, events, losses, weights
from test_losses import CASES, train, write_inputs

from maskwright.config.schema import OptimizerSettings
from maskwright.training import fast_paths, graph_check, graphs
from maskwright.training.optimizer import Optimizers
from maskwright.training.trainer import Trainer

ON_GPU = torch.cuda.is_available()
GRAPH = {"fast.cuda_graph": True}
PLAIN = {"fast.cuda_graph": False}
NO_DROPOUT = {"model.dropout": 0, "model.attention_dropout": 0}
ask_child = graph_check._ask_child


@pytest.fixture(autouse=True)
def checked_in_this_process(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(graph_check, "_ask_child", faults.check_graph_in_this_process)


def said(run):
    return " ".join(events(run, "plan")[0]["execution"])


@pytest.fixture
def run_case(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)

    def call(case, name, settings):
        chosen = CASES[case]
        train(chosen, name, set=chosen | {"steps": 5, "batch_size": 4, "phases": []} | settings)
        return tmp_path / name

    return call


@pytest.mark.parametrize("case", ["modern", "albert", "electra", "regress", "answer", "embed-pairs"])
def test_it_trains_as_the_plain_step_does(case, run_case):
    settings = NO_DROPOUT | {"steps": 16} | ({"lr": 1e-4} if "task" in CASES[case] else {})
    if case == "regress":  # in bf16, rounding alone moves the squared error of four examples by 7%, on a CPU too
        settings["precision"] = "fp32"
    plain = run_case(case, "plain", settings | PLAIN)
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
    inputs, lr = update.args
    return partial(update.func, inputs, lr.clone())


def cannot_capture(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [keeps_its_result, keeps_the_learning_rate, cannot_capture])
def test_a_wrong_graph_gives_way_to_the_plain_step(train, run, tmp_path, monkeypatch, capture):
    monkeypatch.setattr(graphs, "capture", capture)
    train(steps=6, set=GRAPH)
    train(out=tmp_path / "plain", steps=6, set=PLAIN)
    assert codes(run) == {"slow-path"}
    assert losses(run) == pytest.approx(losses(tmp_path / "plain"), abs=0.02 if ON_GPU else 1e-5)


def test_a_child_checks_it_once_for_each_model(train, run, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_check, "_ask_child", ask_child)
    train(steps=2, set=GRAPH)
    assert said(run).endswith("as fast.cuda_graph asks. It passed its check just now.")

    monkeypatch.setattr(
        graph_check, "_COMMAND", [sys.executable, "-c", "import os; print('Lost.', flush=True); os.abort()"]
    )
    train(out=tmp_path / "again", steps=3, lr=1e-3, set=GRAPH)
    assert said(tmp_path / "again").endswith("in an earlier run.")
    train(out=tmp_path / "wider", steps=2, set=GRAPH | {"model.width": 48})
    assert "its trial ended with status -6: Lost." in said(tmp_path / "wider")
    assert (codes(tmp_path / "wider"), len(losses(tmp_path / "wider"))) == ({"slow-path"}, 2)
    assert len(list((tmp_path / "cache" / "graphs").iterdir())) == 1  # a crash may not recur


@pytest.mark.parametrize(
    ("limits", "settings", "expected"),
    [
        ((1e9, 0), {}, "Each step is one CUDA graph, since a plain step uses"),
        ((0, 0), {}, "does not wait for the host"),
        ((1e9, 1e9), {}, "would not repay its check"),
        ((1e9, 0), {"precision": "fp16"}, "fp16's loss scale"),
    ],
)
def test_the_plan_says_whether_it_is_the_default_and_why(train, run, monkeypatch, limits, settings, expected):
    monkeypatch.setattr(fast_paths, "GRAPH_DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(fast_paths, "_IDLE_UTILISATION", limits[0])
    monkeypatch.setattr(fast_paths, "_SECONDS_THAT_REPAY_A_CHILD", limits[1])
    monkeypatch.setattr(fast_paths, "is_plain_cpu_run", lambda _: False)
    train(steps=1, set=settings)
    assert expected in said(run)
    assert not codes(run)


def test_a_shape_that_cannot_be_captured_later_on_ends_the_graphs_and_not_the_run(run_case, monkeypatch):
    phases = {"steps": 8, "phases": CASES["bert"]["phases"]}
    plain = run_case("roberta", "plain", phases | PLAIN)
    capture = graphs.capture

    def at_the_first_length(update, pool):
        return (capture if update.args[0].rows["ids"].shape[1] == 32 else cannot_capture)(update, pool)

    monkeypatch.setattr(graphs, "capture", at_the_first_length)
    graphed = run_case("roberta", "graphed", phases | GRAPH)
    assert "slow-path" in codes(graphed)
    assert losses(graphed) == pytest.approx(losses(plain), rel=0.02 if ON_GPU else 1e-3)


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_step_that_is_skipped_on_the_device_changes_nothing(name, steps_before):
    device = "cuda" if ON_GPU else "cpu"
    encoder = torch.nn.ModuleDict({"blocks": torch.nn.Linear(6, 4), "words": torch.nn.Embedding(5, 6)})
    model = torch.nn.ModuleDict({"encoder": encoder}).to(device)
    optimizers = Optimizers(model, OptimizerSettings(name=name, lazy_words=name == "adamw"))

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
    train(out=tmp_path / "straight", steps=20, set=GRAPH)
    start = partial(start, env={"MASKWRIGHT_CACHE": tmp_path / "cache"})
    start(*flags, before=partial(faults.signal_at, 8, signal.SIGTERM)).ends(75)
    assert len(losses(run)) == 8
    start(*flags).ends(0)
    assert ON_GPU or weights(run) == weights(tmp_path / "straight")
    start(*flags, "--steps", 40, before=partial(faults.wreck_weights_at, 24, float("nan"), 1)).ends(0)
    assert codes(run) == {"non-finite"}
    assert None not in losses(run)


@pytest.mark.parametrize("case", ["modern", "bert", "classify"])
def test_nothing_is_compiled_after_step_3(case, run_case, monkeypatch):
    step, compiled, counts = Trainer.train_step, [], []

    def counted(*arguments):
        step(*arguments)
        counts.append(len(compiled))

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: compiled.append(0) or graph))
    monkeypatch.setattr(Trainer, "train_step", counted)
    run_case(case, "compiled", GRAPH | NO_DROPOUT | {"fast.compile": True, "steps": 10})
    assert 0 < counts[2] == counts[-1]
