"""Threads that share a micro-batch give one thread's losses, and the same bytes every time."""

import signal
from functools import partial

import faults
import pytest
import torch
from helpers import codes, losses, weights

from maskwright.training.trainer import Trainer

ROWS = 67  # enough for two workers, and not an even share
TWO_THREADS = {"threads": 2, "device": "cpu"}


@pytest.fixture(autouse=True)
def one_thread_afterwards():
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("recipe", "settings", "workers"),
    [
        ("modern", {"fast.sampled_softmax": True, "micro_batch": 30}, 2),
        ("electra", {"model.layers": 2}, 2),
        ("bert", {"activation_checkpointing": True}, 1),
    ],
)
def test_workers_train_as_one_thread_does(train, run, tmp_path, monkeypatch, recipe, settings, workers):
    settings = settings | {"device": "cpu", "fast.cooccurrence_init": False}  # its signs depend on the threads
    train(out=tmp_path / "alone", recipe=recipe, steps=4, batch_size=ROWS, set=settings)
    fit, used = Trainer.fit, []
    monkeypatch.setattr(Trainer, "fit", lambda self: used.append(self.update.execution.workers) or fit(self))
    train(recipe=recipe, steps=4, batch_size=ROWS, set=settings | TWO_THREADS)
    assert (used, torch.get_num_threads()) == ([workers], 2)
    assert losses(run) == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)


def test_workers_with_dropout_resume_to_the_same_bytes(start, run, tmp_path):
    flags = ["--steps", 8, "--batch-size", ROWS, "--set", "threads=2", "--device", "cpu"]
    flags += ["--set", "model.dropout=0.1", "--set", "model.attention_dropout=0.1"]
    start(*flags, before=partial(faults.signal_at, 4, signal.SIGTERM)).ends(75)
    start(*flags).ends(0)
    start(*flags, "--out", tmp_path / "straight").ends(0)
    assert weights(run) == weights(tmp_path / "straight")


def test_a_worker_that_runs_out_of_memory_is_given_less(start, run):
    flags = ["--steps", 3, "--batch-size", ROWS, "--set", "threads=2", "--device", "cpu"]
    start(*flags, before=partial(faults.out_of_memory_from, 2, 10)).ends(0)
    assert (codes(run), len(losses(run))) == ({"out-of-memory"}, 3)
