"""The gradient function changes nothing, and what runs it is checked before it is used."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import codes, events, losses

from maskwright.model import dropout
from maskwright.runtime import matmul
from maskwright.training import executors, preflight
from maskwright.training.trainer import Trainer


def test_every_way_to_run_it_gives_the_same_gradients(train, monkeypatch):
    found = []

    def compare(trainer):
        step = trainer.update
        batch = step.objective.batch(range(8), slice(None), 32)
        inputs = step.inputs(batch, batch.targets, 1.0)
        _, expected = executors.loss_and_grads(step._module, step.weights, step.context.device, inputs)
        assert all(weight.grad is None for weight in step.weights)
        plain = step.execution
        for changes in ({"workers": 3}, {"in_place": True}, {"micro_tokens": 96, "workers": 2}):
            step.set_execution(replace(plain, **changes))
            step.forward_backward(inputs)
            torch.testing.assert_close(
                [each.grad.to_dense() for each in step.weights], [each.to_dense() for each in expected]
            )
            found.append(changes)
        step.set_execution(plain)
        fit(trainer)

    fit = Trainer.fit
    monkeypatch.setattr(Trainer, "fit", compare)
    train(steps=1, device="cpu", set={"fast.sampled_softmax": False})
    assert len(found) == 3


def test_weights_that_get_one_gradient_do_not_share_it():
    first, second = (torch.ones(3, requires_grad=True) for _ in range(2))
    executors.add_gradients([first, second], torch.autograd.grad(((first + second) * 2).sum(), [first, second]))
    first.grad.zero_()
    assert second.grad.tolist() == [2, 2, 2]


def test_workers_that_lose_rows_fail_their_check(train, run, monkeypatch):
    threaded = executors.threaded
    monkeypatch.setattr(executors, "threaded", lambda *arguments: threaded(*arguments)[:1])
    try:
        train(steps=2, batch_size=64, device="cpu", set={"threads": 2})
    finally:
        torch.set_num_threads(1)
    assert (codes(run), len(losses(run)), events(run, "plan")[0]["execution"]) == ({"slow-path"}, 2, [])


def test_a_threads_dropout_has_the_rate_and_follows_its_seed_alone():
    def dropped(*seed):
        with dropout.seeded(seed):
            torch.rand(1)
            return dropout.dropout(torch.ones(301, 333), 0.1)

    assert torch.equal(dropped(5, 0), dropped(5, 0))
    assert dropped(5, 0).unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (dropped(5, 0) == 0).float().mean() == pytest.approx(0.1, abs=0.005)
    assert (dropped(5, 0) + dropped(5, 16) == 0).float().mean() == pytest.approx(0.01, abs=0.002)


@pytest.mark.slow
def test_compiling_for_dropout_is_not_timed_as_a_step(train, monkeypatch):
    compiled, while_timed = [], []
    time_trial = preflight._time_trial

    def watched(*arguments):
        before = len(compiled)
        seconds = time_trial(*arguments)
        while_timed.append(len(compiled) - before)
        return seconds

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: compiled.append(0) or graph))
    monkeypatch.setattr(preflight, "_time_trial", watched)
    train(steps=1, set={"fast.compile": True, "model.dropout": 0.1})
    assert compiled and while_timed == [0, 0, 0]


@pytest.mark.parametrize("is_exact", [True, False])
def test_onednn_takes_the_products_only_if_they_stay_exact_and_only_for_the_run(monkeypatch, is_exact):
    monkeypatch.setattr(matmul, "_is_amd_with_avx512", lambda: True)
    exact = torch.Tensor.__matmul__

    def product(left, right):
        return exact(left.double(), right.double()).to(
            left.dtype if is_exact or left.dtype == torch.float64 else torch.bfloat16
        )

    monkeypatch.setattr(torch.Tensor, "__matmul__", product)
    with matmul.fastest_exact_products():
        assert matmul.uses_onednn() == is_exact
    assert not matmul.uses_onednn()


@pytest.mark.parametrize("shape", [(40, 32, 50), (608, 128, 1024), (2048, 768, 256)])
def test_on_this_processor_the_products_are_fp32s(shape):
    left, right = torch.randn(shape[:2]), torch.randn(shape[1:])
    with matmul.fastest_exact_products():
        found = torch.nn.functional.linear(left, right.T, torch.zeros(shape[2]))
    torch.testing.assert_close(found.double(), left.double() @ right.double(), atol=1e-3, rtol=0)
