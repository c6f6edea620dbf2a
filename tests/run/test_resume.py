"""Nothing is lost: stops, kills, and larger budgets."""

import random
import shutil
import signal
import time
from functools import partial

import faults
import pytest
from helpers import as_text, documents, events, losses, wait_for_step, weights

import maskwright
from maskwright import InputError


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_and_exits_75(start, run, number):
    start("--steps", 150, before=partial(faults.signal_at, 7, number)).ends(75)
    assert (run / "checkpoints" / "step-00000007").is_dir()
    assert (maskwright.status(run).state, maskwright.status(run).step) == ("stopped", 7)


def test_stops_and_kills_at_random_moments_change_nothing(start, run, trained):
    draw, flags = random.Random(0), ["--steps", 150, "--save-every", 3]
    for turn, number in enumerate([signal.SIGTERM, signal.SIGKILL] * 3):
        command = start(*flags, before=partial(faults.slow_steps, 0.02))
        wait_for_step(run, 16 * turn + draw.randrange(8, 16))
        time.sleep(draw.random() / 20)
        command.signal(number)
        command.ends(75 if number == signal.SIGTERM else -9)
    for nth_file in (1, 4):
        start(*flags, before=partial(faults.kill_while_saving, nth_file)).ends(-9)
        assert all((folder / "state.json").exists() for folder in (run / "checkpoints").iterdir())
    start(*flags).ends(0)
    assert weights(run) == weights(trained)
    assert losses(run) == losses(trained)
    assert not list(run.rglob("*partial*"))


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(start, run, tmp_path):
    flags = ["--steps", 20, "--save-every", 5, "--set", "keep_checkpoints=9"]
    start(*flags, before=partial(faults.hold_saves_until_step, 9)).ends(0)
    order = [(event["event"], event.get("step")) for event in events(run)]
    assert order.index(("step", 8)) < order.index(("checkpoint", 5))
    run.rename(tmp_path / "first")
    start(*flags, before=partial(faults.signal_at, 5, signal.SIGTERM)).ends(75)
    for name in ("model", "optimizer"):
        path = f"checkpoints/step-00000005/{name}.safetensors"
        assert (run / path).read_bytes() == (tmp_path / "first" / path).read_bytes()


def test_a_kill_during_the_export_is_mended(start, run):
    start("--steps", 3, before=partial(faults.kill_while_saving, 7)).ends(-9)
    assert not (run / "model").exists()
    start("--steps", 3).ends(0)
    assert weights(run)
    assert maskwright.status(run).state == "finished"


@pytest.mark.parametrize("recipe", ["bert", "roberta", "albert", "xlm", "sentibert", "electra"])
def test_every_recipe_resumes_exactly_across_a_phase_change(start, run, corpus, tmp_path, recipe):
    text = corpus
    if recipe == "sentibert":
        text = tmp_path / "trees.txt"
        words = [line.split() for lines in documents(20) for line in lines]
        text.write_text("".join(f"({len(w) % 5} (2 {w[1]}) (3 (2 {w[2]}) (2 {w[4]})))\n" for w in words))
    phases = "phases=[{share: 1}, {share: 1, seq_len: 48, lr: 0.001, warmup: 2}]"
    flags = ["--recipe", recipe, "--steps", 12, "--set", phases, "--set", "model.dropout=0.1"]
    start(*flags, text=text).ends(0)
    undisturbed = weights(run)
    assert {plan["seq_len"] for plan in events(run, "plan")} == {32, 48}
    shutil.rmtree(run)
    for step in (4, 6, 9):
        start(*flags, text=text, before=partial(faults.signal_at, step, signal.SIGTERM)).ends(75)
    start(*flags, text=text).ends(0)
    assert weights(run) == undisturbed


def test_a_finished_run_says_so_and_changes_nothing(start, trained, run):
    shutil.copytree(trained, run)
    assert "already finished" in start("--steps", 150).ends(0).stderr
    assert events(run) == events(trained)


def test_a_larger_budget_goes_on_from_before_the_decay(train, run, tmp_path):
    train(steps=20, warmup=2)
    train(steps=60, warmup=2)
    train(out=tmp_path / "straight", steps=60, warmup=2)
    assert weights(run) == weights(tmp_path / "straight")
    assert maskwright.export(run, tmp_path / "earlier", step=20).step == 20


def test_other_recipes_append_a_warmed_stretch(train, run):
    train(recipe="bert", steps=20)
    before = losses(run)
    assert train(recipe="bert", steps=60).step == 60
    rates = [event["lr"] for event in events(run, "step")]
    assert losses(run)[:20] == before
    assert rates[19] < rates[20] < rates[22] > rates[-1]


@pytest.mark.parametrize(("change", "name"), [({"seed": 1}, "--seed"), ({"set": {"model.layers": 2}}, "model.layers")])
def test_a_changed_identity_is_refused_by_name(train, trained, run, change, name):
    shutil.copytree(trained, run)
    with pytest.raises(InputError, match=name):
        train(steps=200, **change)
    assert events(run) == events(trained)


def test_changed_text_is_refused_but_moved_text_is_not(train, tmp_path):
    first, moved = tmp_path / "first.txt", tmp_path / "moved.txt"
    first.write_text(as_text(documents(60)))
    train(first, steps=2)
    first.rename(moved)
    assert train(moved, steps=4).step == 4
    moved.write_text(as_text(documents(60, seed=5)))
    with pytest.raises(InputError, match="other text"):
        train(moved, steps=6)
