"""What depends on the device: on a GPU if there is one, and otherwise on the CPU. `make gpu-check` runs these."""

import json
import signal
from functools import partial

import faults
import pytest
import torch
from helpers import codes, events, losses

from maskwright.config.architecture import Architecture, ModelConfig
from maskwright.config.schema import Settings
from maskwright.model.attention import Attention, AttentionInputs
from maskwright.model.encoder import Encoder
from maskwright.runtime import launchers
from maskwright.runtime.device import Device, open_device
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage.train_state import TrainState
from maskwright.training.parallelize import Execution, parallelize
from maskwright.training.step import TrainStep

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BACKEND = "inductor" if ON_GPU else "eager"


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_follows_fp32(train, run, tmp_path, precision):
    train(out=tmp_path / "plain", steps=6, lr=2e-3, set={"precision": "fp32"})
    train(steps=6, lr=2e-3, set={"precision": precision})
    assert losses(run) == pytest.approx(losses(tmp_path / "plain"), abs=0.05)


@pytest.mark.parametrize(
    ("budget", "speedup", "precision"),
    [({"time": "1s"}, 2.5, "bf16"), ({"time": "1s"}, 1.1, "fp32"), ({"steps": 1}, 2.5, "fp32")],
)
def test_a_cpu_takes_bf16_only_against_the_clock_and_if_it_is_faster(monkeypatch, budget, speedup, precision):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(Device, "matmul_rate", property(lambda device: speedup if device.precision == "bf16" else 1))
    assert open_device("cpu", Settings(**budget), ProcessGroup(launchers.detect())).precision == precision


def test_attention_in_bf16_matches_fp32_and_hides_other_documents():
    torch.manual_seed(0)
    attention, states = Attention(Architecture(width=64, heads=2)).to(DEVICE), torch.randn(2, 12, 64, device=DEVICE)
    documents = torch.arange(12, device=DEVICE) // 6
    view = AttentionInputs((documents[:, None] == documents)[None, None])
    other = torch.cat([states[:, :6], 9 * states[:, 6:]], 1)
    with torch.autocast(DEVICE, torch.bfloat16):
        halved, beside_other = attention(states, view), attention(other, view)
    torch.testing.assert_close(halved.float(), attention(states, view), atol=0.02, rtol=0.02)
    assert torch.equal(halved[:, :6], beside_other[:, :6])


def test_fp16_lowers_its_scale_after_an_overflow_and_calls_that_no_fault(train, run, monkeypatch):
    monkeypatch.setattr("maskwright.training.trainer.TrainState", lambda: TrainState(loss_scale=2.0**26))
    train(steps=20, set={"precision": "fp16"})
    saved = json.loads((run / "checkpoints" / "step-00000020" / "state.json").read_text())
    assert saved["record"]["state"]["loss_scale"] < 2**22
    assert losses(run)[-1] < losses(run)[0]
    assert not codes(run)


@pytest.mark.parametrize(("error", "expected"), [(0, set()), (0.5, {"slow-path"})])
def test_a_compiled_path_is_used_only_if_it_matches(train, run, trained, monkeypatch, error, expected):
    real = torch.compile

    def compiled(function, **options):
        traced = real(function, backend=BACKEND, fullgraph=True, **options)
        return lambda *arguments: traced(*arguments) * (1 + error)

    monkeypatch.setattr(torch, "compile", compiled)
    train(steps=1, set={"fast.compile": True})
    assert codes(run) == expected
    assert losses(run)[0] == pytest.approx(losses(trained)[0], abs=0.02)


def test_variable_length_attention_matches_the_full_mask(monkeypatch):
    torch.manual_seed(0)
    encoder = Encoder(ModelConfig(layers=5, width=64, heads=2, vocab_size=50, max_positions=512)).to(DEVICE)
    places = torch.arange(512, device=DEVICE)
    rows = {
        "ids": torch.randint(50, (3, 512), device=DEVICE),
        "documents": torch.stack([1 + places // 200, 1 + places // 7, (places < 300).long()]),
        "causal": torch.tensor([False, False, True], device=DEVICE),
    }
    weights = torch.randn(3, 512, 64, device=DEVICE)

    encoder.requires_grad_(ON_GPU)  # on a CPU, FlexAttention only goes forward
    graphs, matrices = [], [weight for weight in encoder.parameters() if weight.ndim == 2]

    def results():
        states = encoder(rows)
        return [states, *(torch.autograd.grad((states * weights).sum(), matrices) if ON_GPU else ())]

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)

    plain = results()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    parallelize(encoder, Execution(512, compile=True, flex_attention=True), ProcessGroup())
    assert max((fast - slow).norm() / slow.norm() for fast, slow in zip(results(), plain, strict=True)) < 1e-3
    # The first block, and one graph each for all later global and all local ones.
    assert sum("flex_attention(" in code for code in graphs) == 3


def test_variable_length_attention_is_used_only_where_it_works(train, run, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=BACKEND))
    train(steps=2, seq_len=256, set={"fast.compile": True, "fast.variable_length": True, "model.layers": 3})
    fell_back = [finding["subject"] for finding in events(run, "finding") if finding["code"] == "slow-path"]
    assert fell_back == ([] if ON_GPU else ["variable_length"])


@pytest.mark.parametrize("recipe", ["modern", "albert"])
def test_an_update_reads_from_the_device_once(train, monkeypatch, recipe):
    update, reads = TrainStep.__call__, []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ not in ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__"):
                return function(*args, **kwargs or {})
            reads.append(function.__name__)
            forbid_waiting(False)
            result = function(*args, **kwargs or {})
            forbid_waiting(True)
            return result

    def forbid_waiting(forbidden):
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("error" if forbidden else "default")

    def watched(*arguments):
        forbid_waiting(True)
        try:
            with Watch():
                return update(*arguments)
        finally:
            forbid_waiting(False)

    monkeypatch.setattr(TrainStep, "__call__", watched)
    train(recipe=recipe, steps=3, set={"micro_batch": 4, "fast.sampled_softmax": True})
    assert reads == ["tolist"] * 3


def test_a_step_that_really_runs_out_of_memory_is_redone_in_smaller_parts(start, train, run, tmp_path):
    squeeze = partial(faults.squeeze_memory_at, 1, spare_bytes=50e6)
    start("--steps", 2, "--batch-size", 2048, "--set", "micro_batch=2048", before=squeeze).ends(0)
    assert "out-of-memory" in codes(run)
    train(out=tmp_path / "roomy", steps=2, batch_size=2048)
    assert losses(run) == pytest.approx(losses(tmp_path / "roomy"), abs=0.02)


def test_one_slow_step_does_not_end_a_time_budget(start, run):
    start("--time", "8s", before=partial(faults.slow_first_step, 4)).ends(0)
    assert len(losses(run)) > 5


def test_a_stopped_run_resumes_on_the_device(start, train, run, tmp_path):
    start("--steps", 20, "--save-every", 3, before=partial(faults.signal_at, 8, signal.SIGTERM)).ends(75)
    start("--steps", 20).ends(0)
    train(out=tmp_path / "straight", steps=20)
    assert events(run, "start")[-1]["device"].startswith(DEVICE)
    assert losses(run) == pytest.approx(losses(tmp_path / "straight"), abs=0.02)
