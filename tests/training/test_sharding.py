"""FSDP2: sharded ranks train as one process does, and their checkpoints are anyone's."""

import signal
from functools import partial

import faults
import pytest
from helpers import SHAPE, Command, all_end, codes, events, horovod, losses, private_network

import maskwright
from maskwright import InputError

pytestmark = private_network
SHARD = ["--set", "shard=true"]


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("modern", {"optimizer.name": "muon", "model.layers": 2}),
        ("albert", {"optimizer.name": "lamb", "model.layers": 2, "activation_checkpointing": True}),
        ("electra", {"optimizer.name": "adamw"}),
    ],
)
def test_two_sharded_ranks_with_unequal_passes_match_one_process(job, train, run, tmp_path, recipe, settings):
    train(out=tmp_path / "alone", recipe=recipe, batch_size=5, steps=10, set=settings)
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    first = all_end(
        job(2, "--recipe", recipe, "--batch-size", 5, "--steps", 10, *flags, *SHARD, "--set", "micro_batch=2"), 0
    )
    assert "sharded over 2 ranks" in first.stderr
    assert losses(run) == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)
    for kind, name in (("step", "grad_norm"), ("eval", "loss")):
        assert events(run, kind)[-1][name] == pytest.approx(events(tmp_path / "alone", kind)[-1][name], rel=1e-3)


def test_a_run_moves_between_sharded_and_whole_and_shards_when_it_must(job, start, run, trained):
    def stopped_at(step, *more):
        return dict.fromkeys(range(3), partial(faults.all_of, partial(faults.signal_at, step, signal.SIGTERM), *more))

    start("--steps", 150, before=stopped_at(4)[0]).ends(75)
    parameters = events(run, "start")[0]["parameters"]
    too_small_for_a_replica = partial(faults.device_memory, (600e6 + 16 * parameters) / 0.9)
    first = all_end(job(3, "--steps", 150, before=stopped_at(8, too_small_for_a_replica)), 75)
    assert "sharded over 3 ranks" in first.stderr
    start("--steps", 150, before=stopped_at(12)[0]).ends(75)
    assert losses(run) == pytest.approx(losses(trained)[:12], abs=1e-4)


def test_a_sharded_run_rolls_back(job, run):
    before = {1: partial(faults.wreck_weights_at, 8, float("nan"), 1)}
    all_end(job(2, "--steps", 14, "--save-every", 5, *SHARD, before=before), 0)
    assert [event["step"] for event in events(run, "resume")] == [5]
    assert codes(run) == {"non-finite"}


def test_running_out_of_memory_ends_every_rank_with_advice(job):
    first, second = job(2, "--steps", 8, *SHARD, before={1: partial(faults.out_of_memory_from, 3, 2)})
    assert "micro_batch=2" in second.fails(1, "out-of-memory").stderr
    first.fails(1, "missing-rank")


def test_sharded_fine_tuning_scores_as_one_process_does(trained, table, run, tmp_path):
    alone = maskwright.finetune(trained, table, out=tmp_path / "alone", steps=4, set={"model.dropout": 0})
    flags = ["--train", table, "--out", run, "--steps", 4, "--set", "model.dropout=0", *SHARD, "--json"]
    together = all_end([Command("finetune", trained, *flags, env=horovod(rank, 2)) for rank in (0, 1)], 0)
    assert together.json["loss"] == pytest.approx(alone.loss, abs=1e-4)


def test_what_cannot_be_sharded_is_refused(trained, text, run):
    with pytest.raises(InputError, match="shard cannot apply: a loss over the whole batch"):
        maskwright.pretrain(text, run, recipe="embed", from_=trained, steps=2, set={"shard": True}, **SHAPE)
