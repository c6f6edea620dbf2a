"""`status` on other trainers' logs."""

import contextlib
import json
import math
import random
import re
from pathlib import Path

import pytest
from helpers import Command

import maskwright
from maskwright import InputError
from maskwright.api.status import examine


def problems(status):
    return {finding.code for finding in status.findings if finding.severity != "info"}


def notes(status):
    return {finding.code for finding in status.findings if finding.severity == "info"} - {"limited-log"}


@pytest.fixture
def judge(tmp_path):
    def call(text, encoding="utf-8"):
        (tmp_path / "log.txt").write_bytes(text.encode(encoding))
        return maskwright.status(tmp_path / "log.txt")

    return call


STUCK = {"plateau", "no-warmup"}
LOGS = Path(__file__).parents[1] / "cases/logs"
# The health, the codes, the step, and the figures that the verdict must give.
CASES = {
    "xlm-pasted-on-one-line-a.txt": ("unhealthy", STUCK, 3555, "7.43"),
    "xlm-short-excerpt-a.log": ("unhealthy", STUCK, 3555, "7.43"),
    "xlm-plateau-below-six.log": ("unhealthy", STUCK, 7455, "5.60 8%"),
    "xlm-healthy-constant-rate-a.log": ("healthy", set(), 15900, "46%"),
    "xlm-evaluations-only-a.log": ("unhealthy", {"plateau"}, 0, "7.72 5%"),
    "trainer-state-stale-loss-a.json": ("healthy", set(), 4000, "3.97"),
    "trainer-state-no-loss.json": ("unknown", {"too-short"}, 9, ""),
    "trainer-console-a.log": ("unhealthy", {"non-finite"}, 0, ""),
    "megatron-a.log": ("healthy", set(), 1000, "9.48 2.98"),
    "fairseq-a.log": ("unknown", set(), 695, "7.47 10.78"),
    "nvidia-dllogger.log": ("unhealthy", {"non-finite"}, 2087, ""),
    "tensorflow-eval-a.log": ("unknown", {"too-short"}, 20, "8.51"),
    "albert-tf2-collapse.log": ("unhealthy", {"collapse"}, 136785, "5.90 6%"),
    "lightning-metrics.csv": ("healthy", set(), 140739, "7.58 3.60"),
    "no-steps-a.log": ("unknown", {"quiet-log"}, 0, ""),
    "tpu-cancelled.log": ("unhealthy", {"crashed"}, 0, ""),
    "cpu-instead-of-gpu.log": ("unhealthy", {"cpu-fallback"}, 1, "4.98"),
    "task-score-state.json": ("unhealthy", {"overfitting"}, 7200, "0.10"),
    "flat-validation.log": ("unhealthy", {"plateau"}, 0, "3.10"),
    "flair-dev-lines.log": ("unhealthy", {"overfitting"}, 4800, "0.03 1.44 0.68"),
    "keras-epochs.log": ("healthy", set(), 3360, "0.52 0.18 0.27 90%"),
    "spacy-table.log": ("unhealthy", {"plateau"}, 1600, "0.00"),
    "names-then-values.log": ("unhealthy", {"plateau"}, 0, "4.29 4%"),
    "fairseq-at-chance.log": ("unhealthy", {"plateau"}, 3375, "1.39 24%"),
    "noisy-at-chance.log": ("unhealthy", {"plateau"}, 1600, ""),
    "zero-loss-zero-gradient.log": ("unhealthy", {"zero-loss"}, 0, ""),
}


@pytest.mark.parametrize("name", sorted(path.name for path in LOGS.iterdir()))
def test_logs_shaped_like_public_reports(name):
    health, codes, step, figures = CASES[name]
    status = maskwright.status(LOGS / name)
    assert (status.health, problems(status) | notes(status), status.step) == (health, codes, step)
    assert not [figure for figure in figures.split() if figure not in status.verdict], status.verdict


@pytest.mark.parametrize(
    ("name", "training", "validation"),
    [("keras-epochs.log", 4, 4), ("flair-dev-lines.log", 60, 12), ("xlm-evaluations-only-a.log", 0, 3)],
)
def test_each_result_is_one_point(name, training, validation):
    history, _ = examine(LOGS / name)
    assert (len(history.steps), len(history.evals)) == (training, validation)


# One record of each trainer, after its source. `bits` is the loss in bits, and `lr` is constant.
FORMATS = {
    "xlm": "INFO - 08/01/19 14:20:30 - 2:02:14 - {step:7} -    6.83 sent/s -   260.45 words/s - MLM-en: {loss:7.4f} -  "
    "- model LR: {lr:.4e}",
    "trainer": "{{'loss': {loss:.4f}, 'grad_norm': 1.2, 'learning_rate': {lr}, 'epoch': {epoch:.2f}}}",
    "trainer with bars": "\r 10%|█  | {step}/9000 [00:05<01:00, 9.1it/s]\r  \r{{'loss': '{loss:.4g}', "
    "'learning_rate': '{lr}', 'epoch': '{epoch:.2f}'}}\n\r100%|███| 7/7 [00:01<00:00, 5.0it/s]",
    "megatron": " [2025-04-13 23:41:57] iteration {step:8}/  100000 | consumed samples: 204800 | elapsed time per "
    "iteration (ms): 821.0 | learning rate: {lr:.3E} | lm loss: {loss:.6E} | sop loss: 6.9E-01 | loss scale: 16384.0 | "
    "grad norm: 1.812 | number of skipped iterations:   0 | number of nan iterations:   0 |",
    "fairseq": "2021-10-15 11:33:32 | INFO | train_inner | epoch 001:    100 / 487 loss={bits:.3f}, ppl=9, wpb=1000, "
    "num_updates={step}, lr={lr}, gnorm=1.5",
    "fairseq json": '[2021-10-15 11:33:32,000][train_inner][INFO] - {{"epoch": 1, "update": 0.5, "loss": "{bits:.3f}", '
    '"num_updates": "{step}", "lr": "{lr}", "gnorm": "1.5"}}',
    "composer": "[batch={step}/70000]:\n\t Train time/batch: {step}\n\t Train time/sample: 4096\n\t Train "
    "loss/train/total: {loss:.4f}\n\t Train lr-DecoupledAdamW/group0: {lr:.4f}",
    "lightning": "Epoch 0:  50%|██  | {step}/9000 [00:10<00:10, 9.9it/s, v_num=0, train_loss_step={loss:.3f}]",
    "nvidia": "DLL 2020-12-07 20:04:34.092791 - Iteration: {step}  throughput_train : 145.2 seq/s mlm_loss : {loss:.4f}"
    "  nsp_loss : 0.6735  total_loss : 11.1256  avg_loss_step : 11.1381  learning_rate : {lr}",
    "nvidia json": 'DLLL {{"timestamp": "1.5", "type": "LOG", "step": [0, {step}], "data": {{"average_loss": {loss}, '
    '"learning_rate": {lr}}}}}',
    "tensorflow": "INFO:tensorflow:loss = {loss}, step = {step} (61.2 sec)\nINFO:tensorflow:global_step/sec: 1.6",
    "tensorflow eval": "INFO:tensorflow:***** Eval results *****\nINFO:tensorflow:  global_step = {step}\n"
    "INFO:tensorflow:  loss = 9.9\nINFO:tensorflow:  masked_lm_loss = {loss}",
    "keras": "{step}/9000 [=>....] - ETA: 1:02 - loss: {loss:.4f}",
    "home-made": "Train step {step:,} -- Loss: 11.174, MLM: {loss:.3f}, SOP: 0.695 -- It/s: 1.69",
}
TABLES = {
    "csv": ("epoch,step,train_loss,val_loss", "0,{step},{loss},"),
    "notebook": ("Step\tTraining Loss\tValidation Loss", "{step}\t{loss:.6f}\tNo log"),
    "markdown": ("| Training Loss | Epoch | Step |\n|:--:|:--:|:--:|", "| {loss:.4f} | {epoch} | {step} |"),
    "export": ('"Step","my-run - train/loss"', '"{step}","{loss}"'),
}
CURVES = {
    "healthy": lambda step: 2.5 + 7 * math.exp(-step / 900),
    "plateau": lambda step: 7.35 + 3 * math.exp(-step / 90),
    "collapse": lambda step: 2.5 + 7 * math.exp(-step / 500) if step < 3000 else 7.2,
    "non-finite": lambda step: 2.5 + 7 * math.exp(-step / 900) if step < 3000 else math.nan,
}


def lines(layout, curve, noise=0.05):
    draw = random.Random(0)
    header, record = TABLES.get(layout) or ("", FORMATS[layout])
    losses = {step: CURVES[curve](step) + draw.gauss(0, noise) for step in range(100, 4001, 100)}
    records = [
        record.format(step=step, loss=loss, bits=loss / math.log(2), lr=1e-4, epoch=step / 1000)
        for step, loss in losses.items()
    ]
    return [header, *records]


def assert_judged(status, curve):
    expected = ("healthy", set()) if curve == "healthy" else ("unhealthy", {curve})
    assert (status.health, problems(status) - {"no-warmup"}) == expected, status.verdict


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("layout", [*FORMATS, *TABLES])
def test_every_trainers_layout(judge, layout, curve):
    status = judge("\n".join(lines(layout, curve)) + "\n")
    assert_judged(status, curve)
    assert status.step == (0 if layout == "trainer" else 4000)


PASTES = {
    "on one line": lambda text: " ".join(text.split()),
    "in a report": lambda text: f"Is this normal? My loss is 7 after 3 days.\n```\n{text}\n```\nThanks!",
    "quoted": lambda text: "\n".join(f"> {line}" for line in text.split("\n")),
    "coloured": lambda text: text.replace(": ", ": \x1b[1;32m").replace("=", "=\x1b[0m"),
    "by two ranks": lambda text: "\n".join(f"[1,{n}]<stdout>:{line}" for line in text.split("\n") for n in (0, 1)),
    "from windows": lambda text: text.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("layout", FORMATS)
def test_as_people_paste_it(judge, layout, paste):
    for curve in ("healthy", "plateau"):
        text = "\n".join(lines(layout, curve))
        assert judge(PASTES[paste](text)).verdict == judge(text).verdict


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(judge, encoding):
    text = "Entraînement\n" + "\n".join(lines("xlm", "plateau"))
    assert judge(text, encoding) == judge(text)


def test_decimal_commas(judge):
    text = "\n".join(lines("csv", "healthy"))
    assert judge(text.replace(",", ";").replace(".", ",")) == judge(text)


def test_validation_and_summaries_are_not_training_losses(judge):
    megatron = " validation loss at iteration 4000 | lm loss value: 8.5E+00 | lm loss PPL: 4.9E+03 |"
    fairseq = (
        "| INFO | valid | epoch 001 | valid on 'valid' subset | loss 12.263 | ppl 4914 | num_updates 4000\n"
        "| INFO | train | epoch 001 | loss 9.9 | ppl 955 | num_updates 4000 | lr 0.0001"
    )
    trainer = "{'eval_loss': 8.5, 'eval_runtime': 1.0}\n{'train_runtime': 9.0, 'train_loss': 6.9, 'epoch': 4.0}"
    for layout, ending in (("megatron", megatron), ("fairseq", fairseq), ("trainer", trainer)):
        status = judge("\n".join([*lines(layout, "healthy", noise=0), ending]))
        assert status.loss == pytest.approx(8.5, abs=0.01)
        assert "2.58" in status.verdict
        assert (status.state == "finished") == (layout == "trainer")


def test_a_restart_supersedes_what_it_redoes(judge):
    status = judge("\n".join([*lines("xlm", "non-finite"), *lines("xlm", "healthy")[20:25]]))
    assert (status.health, status.step) == ("healthy", 2400)


def test_steps_that_count_within_each_epoch(judge):
    bars = [
        f"Epoch {epoch}: 50%|█| {step}/100 [00:10<00:10, loss={CURVES['healthy'](10 * (100 * epoch + step)):.2f}]"
        for epoch in range(4)
        for step in (25, 50, 75, 100)
    ]
    status = judge("\n".join(bars))
    assert (status.health, status.step) == ("healthy", 400)


@pytest.mark.parametrize(
    ("losses", "health", "expected"),
    [
        ([8, 6.5, 5, 4, 3.5, 3.2], "healthy", set()),
        ([8, 6.8, 6.75, 6.72, 6.7, 6.71], "unhealthy", {"plateau"}),
        ([8, 6, 4, 3, 6.9, 6.9], "unhealthy", {"collapse"}),
        ([8, 6, 4, 0, 0, 0], "unhealthy", {"non-finite"}),
        ([9, 8, 7.4, 7, 6.6, 6.3], "unknown", set()),
        ([2.1, 2.1, 2.09, 2.11, 2.1, 2.1], "unknown", set()),
        ([0.7, 0.69, 0.694, 0.693, 0.692, 0.693], "unhealthy", {"plateau"}),
        ([0.69, 0.5, 0.3, 0.2, 0.15, 0.1], "healthy", set()),
        ([5.2, 4.1, 4.05, 4.07, 4.04, 4.05], "unhealthy", {"plateau"}),
    ],
)
def test_trainer_states(tmp_path, losses, health, expected):
    log = [
        {"step": 500 * n, "loss": loss, "grad_norm": 1 if loss else math.nan, "learning_rate": 1e-3 / n}
        for n, loss in enumerate(losses, 1)
    ]
    state = {"log_history": log, "global_step": 3000, "max_steps": 3000}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    status = maskwright.status(tmp_path)
    assert (status.state, status.health, problems(status)) == ("finished", health, expected)


# An epoch of fine-tuning: what is printed during it, and at its end. `percent` is the score, times 100.
FINE_TUNING = {
    "trainer": (
        "{{'loss': {loss}, 'grad_norm': 2.0, 'learning_rate': 2e-05, 'epoch': {epoch}.0}}",
        "{{'eval_loss': {held}, 'eval_{name}': {score}, 'eval_runtime': 3.1, 'epoch': {epoch}.0}}",
    ),
    "keras 2": (
        "Epoch {epoch}/9",
        "500/500 [======] - 9s 18ms/step - loss: {loss} - {name}: 0.99 - val_loss: {held} - val_{name}: {score}",
    ),
    "keras 3": (
        "Epoch {epoch}/9",
        "500/500 ━━━━━━ 9s 18ms/step - {name}: 0.99 - loss: {loss} - val_{name}: {score} - val_loss: {held}",
    ),
    "flair": (
        "epoch {epoch} - iter 500/500 - loss {loss} - lr: 0.00002",
        "DEV : loss {held} - {name} (micro avg)  {score}\nTEST : loss 9.1 - {name} (micro avg)  0.01",
    ),
    "lightning": (
        "Epoch {epoch}: 100%|██| 500/500 [00:10<00:00, 9.9it/s, loss={loss}, val_loss={held}, val_{name}={score}]",
        "",
    ),
    "one line": ("[Epoch {epoch}] Train: loss {loss}, {name} 99.0% | Val: loss {held}, {name} {percent}%", ""),
    "two lines": ("Epoch {epoch}\n\tTrain Loss: {loss}", "\t Val. Loss: {held} | {name}: {percent}"),
    "announced": (
        "Epoch {epoch}\nTraining...\n  Average training loss: {loss}",
        "Running Validation...\n  {name}: {score}\n  Validation Loss: {held}",
    ),
    "bracketed": ("Epoch {epoch}\nTraining loss: {loss}", "Validation loss: {held}\n{name} Score (Weighted): {score}"),
    "counted": (
        "Train Epoch: {epoch}\tLoss: {loss}",
        "Test set: Average loss: {held}, {name}: {right}/2000 ({percent}%)",
    ),
    "tagged": ("[train] step {epoch}000 loss={loss}", "[eval] step {epoch}000 loss={held} {name}={score}"),
    "tested": ("Epoch: {epoch}, train loss: {loss}, test loss: {held}, test {name}: {score}", ""),
    "notebook": ("Epoch\tTraining Loss\tValidation Loss\t{name}", "{epoch}\t{loss}\t{held}\t{score}"),
    "aligned": ("  epoch    train loss    valid loss    {name}", "  {epoch}/9   {loss}   {held}   {percent}%"),
    "names above": ("** train_loss; dev_loss; dev_{name} **", "{loss} {held} {score}"),
}
FALLS = "0.62 0.35 0.2 0.11 0.06 0.03"
# The training losses, the validation losses, the scores, and the result that is due.
STORIES = {
    "learns": (FALLS, "0.45 0.36 0.31 0.29 0.28 0.28", "0.78 0.83 0.86 0.87 0.88 0.88", "healthy"),
    "learns at once": (FALLS, "0.25 0.27 0.33 0.39 0.44 0.47", "0.91 0.915 0.91 0.92 0.912 0.914", "healthy"),
    "is perfect": (FALLS, "0.1 0.02 0.01 0.01 0.01 0.01", "1 1 1 1 1 1", "healthy"),
    "learns a hard task": ("2.9 2.4 2.1 1.9 1.8 1.7", "2.6 2.3 2.2 2.1 2 2", "0.2 0.3 0.36 0.4 0.42 0.43", "healthy"),
    "passes ln 2": ("1.5 1.1 0.9 0.7 0.69 0.68", "1.2 1 0.8 0.7 0.7 0.69", "0.5 0.6 0.7 0.74 0.75 0.75", "healthy"),
    "has a modest score": (FALLS, "0.5 0.45 0.42 0.4 0.4 0.39", "0.33 0.35 0.34 0.36 0.35 0.36", "unknown"),
    "creeps up": (FALLS, "0.5 0.45 0.42 0.4 0.39 0.38", "0.02 0.05 0.09 0.12 0.15 0.17", "unknown"),
    "has a poor score": (FALLS, "0.4 0.41 0.39 0.4 0.42 0.41", "0.11 0.13 0.12 0.13 0.14 0.13", "overfitting"),
    "memorises": (FALLS, "0.7 0.8 1 1.3 1.5 1.8", "0.5 0.52 0.49 0.51 0.5 0.51", "overfitting"),
    "declines": (FALLS, "0.4 0.38 0.45 0.6 0.7 0.8", "0.84 0.86 0.85 0.83 0.82 0.8", "overfitting"),
    "gives one answer": ("0.5 0.43 0.42 0.42 0.43 0.42", "0.44 0.42 0.43 0.42 0.42 0.42", "0.85 " * 6, "plateau"),
    "finds one answer": (
        "0.55 0.36 0.33 0.33 0.32 0.33",
        "0.36 0.34 0.33 0.33 0.32 0.33",
        "0.85" + " 0.9" * 5,
        "plateau",
    ),
    "exhausts a small test": (FALLS, "0.4 0.25 0.2 0.19 0.18 0.18", "0.85" + " 0.95" * 5, "healthy"),
    "levels off": (
        "0.6 0.3 0.26 0.25 0.24 0.24",
        "0.4 0.33 0.31 0.3 0.3 0.3",
        "0.8 0.86 0.87 0.88 0.88 0.88",
        "healthy",
    ),
    "is frozen": ("0.9 0.88 0.85 0.83 0.8 0.78", "0.81 " * 6, "0.7 " * 6, "plateau"),
    "guesses": ("1.65 1.62 1.6 1.62 1.61 1.6", "1.62 1.61 1.6 1.61 1.62 1.61", "0.2 0.22 0.19 0.2 0.21 0.2", "plateau"),
    "forgets": ("0.6 0.35 0.3 0.68 0.7 0.69", "0.4 0.33 0.3 0.69 0.7 0.69", "0.8 0.85 0.87 0.5 0.5 0.5", "collapse"),
}


def result(status):
    return "+".join(sorted(problems(status))) or status.health


def epochs(layout, story, name):
    columns = zip(*(map(float, column.split()) for column in STORIES[story][:3]), strict=True)
    return "".join(
        f"{line}\n".format(
            epoch=n,
            loss=loss,
            held=held,
            score=score,
            percent=round(100 * score, 1),
            right=round(2000 * score),
            name=name,
        )
        for n, (loss, held, score) in enumerate(columns, 1)
        for line in FINE_TUNING[layout]
    )


@pytest.mark.parametrize("story", STORIES)
def test_the_task_score_outranks_the_losses(judge, story):
    _, validation, _, expected = STORIES[story]
    for layout in FINE_TUNING:
        if (layout, story) == ("lightning", "is frozen"):  # its bar repeats old results, so these are not new ones
            continue
        for name in ("accuracy", "f1"):
            status = judge(epochs(layout, story, name))
            assert (result(status), status.loss) == (expected, float(validation.split()[-1])), (layout, name, status)


@pytest.mark.parametrize(
    ("training", "validation", "expected"),
    [
        ("2.4 2.2 2.1 2 1.9 1.9", "2.1 2.05 2.02 2 1.99 1.98", "healthy"),
        ("2.1 2.1 2.11 2.09 2.1 2.1", "2.3 2.2 2.1 2.05 2 1.95", "healthy"),
        ("2.4 2.2 2.1 2 1.9 1.9", "2.01 2 2 1.99 1.99 1.98", "unknown"),
        ("2.4 2.2 2.1 2 1.9 1.9", "2.1 2.05 2.02 2 1.99 nan", "unknown"),
        ("9 7 5 4 3 2.5", "8 7.4 7.1 7 6.9 6.8", "unknown"),
        ("2.4 2.2 2.1 2 1.9 1.9", "1.52 1.53 1.51 1.52 1.53 1.52", "plateau"),
        ("2.6 2.2 1.8 1.4 1 0.6", "2.6 2.5 2.6 2.9 3.4 4", "overfitting"),
    ],
)
def test_the_validation_loss_outranks_the_training_loss(judge, training, validation, expected):
    rows = zip(training.split(), validation.split(), strict=True)
    status = judge("step,loss,val_loss\n" + "".join(f"{n}00,{a},{b}\n" for n, (a, b) in enumerate(rows, 1)))
    assert result(status) == expected, status.verdict


@pytest.mark.parametrize(("score", "expected"), [(0.9, "healthy"), (0.4, "unknown"), (0.05, "unknown")])
def test_one_evaluation_at_the_end(judge, score, expected):
    steps = "".join(f"{{'loss': {loss}, 'epoch': {n}}}\n" for n, loss in enumerate(FALLS.split(), 1))
    status = judge(f"{steps}***** eval metrics *****\n  epoch = 6.0\n  eval_f1 = {score}\n  eval_loss = 0.2\n")
    assert result(status) == expected
    assert f"{score:.2f}" in status.verdict


def evaluations(validation, training=(0.6, 0.3, 0.2), rates=(4e-5, 2e-5, 1e-6), **scores):
    """Return three epochs of the Trainer's console."""
    return "".join(
        f"{ {'loss': training[n], 'learning_rate': rates[n], 'epoch': n + 1} }\n"
        f"{ {f'eval_{name}': values[n] for name, values in dict(loss=validation, **scores).items()} }\n"
        for n in range(3)
    )


@pytest.mark.parametrize("flattering", [{}, {"accuracy": (0.9, 0.92, 0.94)}, {"f1": (0.9, 0.92, 0.94)}])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("roc_auc", (0.497, 0.503, 0.51)),
        ("matthews_correlation", (0.01, 0, -0.01)),
        ("pearson", (math.nan,) * 3),
        ("r2", (-300, -2, -0.02)),
        *((name, (0, 0, 0)) for name in ("recall", "macro_fscore", "qwk", "cohen_kappa")),
    ],
)
def test_one_score_at_chance_outweighs_the_others(judge, name, values, flattering):
    status = judge(evaluations((0.3, 0.24, 0.2), **flattering, **{name: values}))
    assert result(status) == "plateau"
    assert f"{name} {values[-1]:.2f}" in status.verdict
    # With most of its schedule ahead, and a falling validation loss, the run may yet learn.
    assert result(judge(evaluations((0.3, 0.24, 0.2), rates=(4e-5,) * 3, **flattering, **{name: values}))) == "unknown"


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"roc_auc": (0.7, 0.72, 0.73)}, "healthy"),
        ({"roc_auc": (0.6, 0.61, 0.62)}, "unknown"),
        ({"pearson": (math.nan, 0.6, 0.8)}, "healthy"),
        ({"pearson": (0.6, 0.8, math.nan)}, "overfitting"),
        ({"f1": (0.36, 0.41, 0.43), "accuracy": (0.94,) * 3}, "healthy"),
        ({"dev_cosine_ndcg@10": (0.33, 0.37, 0.39), "dev_cosine_recall@1": (0.01,) * 3}, "healthy"),
        ({"accuracy": (0.36, 0.41, 0.43)}, "unknown"),
        ({"f1": (0.6, 0.7, 0.8), "accuracy": (0.01, 0.02, 0.03)}, "healthy"),
        ({"f1": (0.6, 0.7, 0.8), "pr_auc": (0.3, 0.4, 0.45)}, "healthy"),
        ({"common_auc": (0.7, 0.8, 0.9), "absent_auc": (math.nan,) * 3}, "healthy"),
    ],
)
def test_each_score_has_its_own_scale(judge, scores, expected):
    assert result(judge(evaluations((0.3, 0.24, 0.2), **scores))) == expected


@pytest.mark.parametrize("name", ["spearman_cosine", "accuracy"])
def test_a_high_score_that_rises_is_no_overfitting(judge, name):
    assert result(judge(evaluations((4.9, 5.1, 5.2), (4.8, 4.3, 4), **{name: (0.84, 0.86, 0.865)}))) == "healthy"


@pytest.mark.parametrize(
    ("line", "first", "expected"),
    [
        ("Epoch {}, Loss: {}", 320, "unknown"),
        ("Epoch {}\nLosses {{'ner': {}}}", 320, "unknown"),
        ("Epoch {}, Loss: {}", 25, "collapse"),
        ("Epoch {}, MLM loss: {}", 320, "collapse"),
    ],
)
def test_a_high_loss_that_has_fallen_may_be_a_sum(judge, line, first, expected):
    log = "\n".join(line.format(n + 1, 25 + (first - 25) / 2**n + n % 2 / 100) for n in range(30))
    assert result(judge(log)) == expected


def test_summed_losses_that_grow_are_no_collapse_while_the_score_rises(judge):
    rows = [(0, 41.5, 0), (200, 2210.3, 58.1), (400, 1650.9, 74.6), (600, 1902.2, 80.3), (800, 2400.1, 82)]
    table = "".join(f"  0  {step:6}  {loss / 9:12.2f}  {loss:8.2f}  {score:6.2f}\n" for step, loss, score in rows)
    status = judge(f"E    #       LOSS TOK2VEC  LOSS NER  ENTS_F\n---  ------  ------------  --------  ------\n{table}")
    assert (result(status), status.step) == ("healthy", 800)


@pytest.mark.parametrize("classes", [2, 3, 4, 5])
def test_noisy_losses_at_chance_and_below_it(judge, classes):
    def log(seed, fall, noise=0.1):
        draw = random.Random(seed)
        losses = (math.log(classes) * (1 - fall * n / 60) + draw.gauss(0, noise) for n in range(60))
        return "".join(f"step {25 * n} loss {loss:.4f}\n" for n, loss in enumerate(losses, 1))

    assert [result(judge(log(seed, 0))) for seed in range(10)] == ["plateau"] * 10
    assert [result(judge(log(seed, 0.75))) for seed in range(10)] == ["healthy"] * 10
    assert "healthy" not in [result(judge(log(seed, 0, noise=0.3))) for seed in range(20)]


@pytest.mark.parametrize("has_loss", [True, False])
@pytest.mark.parametrize(
    ("broken", "scale", "expected"),
    [(8, 16384, "non-finite"), (40, 1, "non-finite"), (1, 1, "non-finite"), (1, 16384, "unknown")],
)
def test_megatron_with_only_the_gradient_not_finite(judge, has_loss, broken, scale, expected):
    records = [line.replace("16384", str(scale)) for line in lines("megatron", "healthy")]
    for index in range(-broken, 0):
        records[index] = records[index].replace("grad norm: 1.812", "grad norm: nan")
        if not has_loss:  # Megatron leaves out a loss that is NaN
            records[index] = re.sub(r" (lm|sop) loss: \S+ \|", "", records[index])
    status = judge("\n".join(records))
    assert (result(status), status.step) == (expected, 4000)
    if expected == "non-finite":
        assert status.findings[0].step == 4100 - 100 * broken


@pytest.mark.parametrize(
    ("old", "new", "last", "expected"),
    [
        ("skipped iterations:   0", "skipped iterations: 100", 8, "non-finite"),
        ("skipped iterations:   0", "skipped iterations:   2", 8, "healthy"),
        ("grad norm: 1.812", "grad norm: 0.000", 8, "plateau"),
        ("grad norm: 1.812", "grad norm: 0.000", 40, "healthy"),  # without clipping it is not measured
    ],
)
def test_megatron_steps_that_change_no_weight(judge, old, new, last, expected):
    records = lines("megatron", "healthy")
    status = judge("\n".join([*records[:-last], *(line.replace(old, new) for line in records[-last:])]))
    assert result(status) == expected
    assert expected == "healthy" or status.findings[0].step == 3300


def test_steps_skipped_while_the_loss_scale_settles_are_no_fault(judge):
    line = " iteration {}/ 9000 | consumed samples: 8 | loss scale: {}.0 | number of skipped iterations: 1 |\n"
    assert result(judge("".join(line.format(n, 2 ** (33 - n)) for n in range(1, 12)))) == "unknown"


def test_an_overflow_that_passed_is_no_fault(judge):
    records = lines("megatron", "healthy")
    records[:4] = [line.replace("grad norm: 1.812", "grad norm: inf") for line in records[:4]]
    assert result(judge("\n".join(records))) == "healthy"


@pytest.mark.parametrize(
    ("losses", "gradient", "expected"),
    [("0.9 0.8 0 0 0", 0, "zero-loss"), ("0.9 0.8 0 0 0", "nan", "non-finite"), ("0.9 0.2 0.001 0 0 0", 0, "healthy")],
)
def test_losses_of_zero(judge, losses, gradient, expected):
    rows = [f"{n}00,{loss},{gradient if loss == '0' else 1}\n" for n, loss in enumerate(losses.split(), 1)]
    assert result(judge("step,loss,grad_norm\n" + "".join(rows))) == expected


NOISE = (
    "10:00:00.0: W tensorflow/dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: x\n"
    "WARNING:root:Retrying after ConnectionError: refused\n"
)
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n'
WRAPPER = "\nERROR: failed (exitcode: 1)\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"


@pytest.mark.parametrize(
    ("text", "state", "expected"),
    [
        ("", "running", set()),
        (f"{TRACEBACK}torch.OutOfMemoryError: CUDA out of memory.{WRAPPER}", "failed", {"out-of-memory"}),
        (f"{TRACEBACK}ModuleNotFoundError: No module named 'apex'{WRAPPER}", "failed", {"crashed"}),
        (f"train.py: error: unrecognized arguments: --local-rank=1{WRAPPER}", "failed", {"launcher-conflict"}),
        (f"{TRACEBACK}RuntimeError: CUDA error: invalid device ordinal", "failed", {"launcher-conflict"}),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***", "failed", {"killed"}),
        ("Loading examples\nKilled\n", "failed", {"killed"}),
        ("0 - Global rank    : 0\n0 - World size     : 1\n" * 4, "running", {"launcher-conflict"}),
        ("0 - Global rank    : 0\n0 - World size     : 1\n", "running", set()),
        ("GPU available: True (cuda), used: False", "running", {"cpu-fallback"}),
        ("failed call to cuInit: UNKNOWN ERROR (303)\nINFO:tensorflow:Found TPU system:", "running", set()),
    ],
)
def test_a_log_without_steps(judge, text, state, expected):
    status = judge(NOISE + text)
    assert (status.state, problems(status)) == (state, expected)
    assert not [finding for finding in status.findings if "ChildFailedError" in finding.message]


def test_a_bar_that_is_drawn_again_does_not_hide_the_error(judge):
    bars = lines("lightning", "healthy")
    assert judge("\n".join([*bars, f"{TRACEBACK}IndexError: index out of range in self", bars[-1]])).state == "failed"


def test_words_around_a_log_are_not_part_of_it(judge):
    log = "\n".join(lines("trainer", "healthy"))
    report = f"I came from fairseq.\n  Gradient Accumulation steps = 4\n{log}\nA larger batch gives CUDA out of memory."
    assert judge(report).verdict == judge(log).verdict


def test_only_an_error_after_the_last_loss_is_fatal(judge):
    log = "\n".join(lines("megatron", "healthy"))
    error = f"\n{TRACEBACK}OSError: [Errno 28] No space left on device\n"
    assert problems(judge(log + error)) == {"low-disk"}
    assert judge(error + log).health == "healthy"


@pytest.mark.parametrize("content", ["", "just words", '{"log_history": [1]}', '{"log_history": [', "\0\xff" * 99])
def test_what_is_no_log_is_refused(judge, content):
    with pytest.raises(InputError, check=lambda error: error.code == "bad-input"):
        judge(content)


def test_the_command_line_and_the_report(tmp_path):
    (tmp_path / "train.log").write_text("\n".join(lines("xlm", "plateau")))
    printed = Command("status", tmp_path).ends(0).stdout
    verdict = maskwright.status(tmp_path).verdict
    assert "plateau" in verdict
    assert verdict in " ".join(printed.split())
    maskwright.report(tmp_path)
    assert verdict in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("unit", ["[", "{", "a ", " ", "1", "a_", "1/", "Exception ignored in"])
def test_a_very_long_line_is_refused_as_no_log(judge, unit):
    with pytest.raises(InputError, check=lambda error: error.code == "bad-input"):
        judge(unit * (100_000 // len(unit)))


def mangled(draw, records):
    """Return the records cut, shuffled, run together or mixed with rubbish."""
    header, *records = records
    if draw.random() < 0.5:
        draw.shuffle(records)
    if draw.random() < 0.5:
        records = draw.sample(records, draw.randrange(1, 8)) if draw.random() < 0.5 else records[draw.randrange(40) :]
    text = draw.choice(["\n", "\n", " "]).join([header, *records])
    start = draw.choice([0, draw.randrange(len(text))])
    return text[start : draw.choice([None, draw.randrange(start, len(text) + 1)])]


def test_mangled_logs_are_never_healthy_without_a_falling_loss(judge):
    draw = random.Random(0)
    verdicts = []
    for _ in range(500):
        curve = draw.choice(["healthy", "plateau", "plateau"])
        text = mangled(draw, lines(draw.choice([*FORMATS, *TABLES]), curve))
        with contextlib.suppress(InputError):
            verdicts.append(judge(text).health)
            assert verdicts[-1] != "healthy" or curve == "healthy", text
    assert set(verdicts) == {"healthy", "unhealthy", "unknown"}


def test_random_text_never_breaks_the_reader(judge):
    draw = random.Random(0)
    names = [
        "loss",
        "step",
        "epoch",
        "lr",
        "eval_loss",
        "grad_norm",
        "loss_scale",
        "acc",
        "val_acc",
        "ppl",
        "max_steps",
        "val_f1",
    ]
    values = ["0", "-1", "3", "3", "1e999", "nan", "-inf", "1e-320", "9" * 30, "1e300", "5000", "0.5", ""]
    glue = [" ", " ", "\n", ",", "}", "{", "\r", '"', "\t", "\0", "█", "KeyError: ", "/9 [0"]
    judged = 0
    for _ in range(700):
        pairs = [(draw.choice(names), draw.choice(values)) for _ in range(draw.randrange(60))]
        text = "".join(f"{name}{draw.choice(':= ,')}{value}{draw.choice(glue)}" for name, value in pairs)
        with contextlib.suppress(InputError):
            status = judge(text)
            judged += 1
            losses = {value for name, value in pairs if name in ("loss", "eval_loss", "ppl")}
            assert status.health != "healthy" or len(losses) > 1
    assert judged > 500


@pytest.mark.parametrize("last_step", [200, 600])
def test_a_stale_progress_bar_does_not_count_steps_within_epochs(last_step, tmp_path):
    lines = []
    for step in range(20, last_step + 1, 20):
        if step != 140:  # the first of the second epoch
            lines.append(f" 50%|#####     | {step}/{last_step} [00:01<00:02, 203.16it/s]")
        lines.append(f"{{'loss': '{5 - step / 200:.3f}', 'learning_rate': '0.02', 'epoch': '{step / 125}'}}")
    (tmp_path / "console.log").write_text("\n".join(lines))
    assert maskwright.status(tmp_path / "console.log").step == last_step
