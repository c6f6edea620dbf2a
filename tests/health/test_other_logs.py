"""`status` on other trainers' logs."""

import contextlib
import json
import math
import random

import pytest
from helpers import Command, shared

import maskwright
from maskwright import InputError


def problems(status):
    return {finding.code for finding in status.findings if finding.severity != "info"}


def everything_said(status):
    return " ".join([status.verdict, *(f"{finding.message} {finding.fix}" for finding in status.findings)])


@pytest.fixture
def judge(tmp_path):
    def call(text, encoding="utf-8"):
        (tmp_path / "log.txt").write_bytes(text.encode(encoding))
        return maskwright.status(tmp_path / "log.txt")

    return call


STUCK = {"plateau", "no-warmup"}
# The health, the warnings and errors, and what must be said.
CASES = {
    "xlm-pasted-on-one-line-a.txt": ("unhealthy", STUCK, "Not learning|7.43|step 3,555|cause: no warm-up"),
    "xlm-short-excerpt-a.log": ("unhealthy", STUCK, "Not learning|7.43|step 3,555|cause: no warm-up"),
    "xlm-plateau-below-six.log": ("unhealthy", STUCK, "probably not learning|8% accuracy"),
    "xlm-healthy-constant-rate-a.log": ("healthy", set(), "Nothing wrong|46%"),
    "xlm-evaluations-only-a.log": ("unhealthy", {"plateau"}, "Not learning|7.72|5% accuracy"),
    "trainer-state-stale-loss-a.json": ("healthy", set(), "to 3.97"),
    "trainer-state-no-loss.json": ("unknown", set(), "Too short to tell|finished after 9 steps, before any loss"),
    "trainer-console-a.log": ("unhealthy", {"non-finite"}, "gradient is NaN|0 hides"),
    "megatron-a.log": ("healthy", set(), "Nothing wrong|from 9.48 to 2.98"),
    "fairseq-a.log": ("unknown", set(), "Nothing wrong|still falling, in warm-up|7.47 nats (10.78 bits)"),
    "nvidia-dllogger.log": ("unhealthy", {"non-finite"}, "loss scale has fallen 11 times|no step follows"),
    "tensorflow-eval-a.log": ("unknown", set(), "Nothing is learned yet at step 20|8.51|at chance|not loaded"),
    "albert-tf2-collapse.log": ("unhealthy", {"collapse"}, "2.07|5.90|from 45% to 6%"),
    "lightning-metrics.csv": ("healthy", set(), "Nothing wrong|from 7.58 to 3.60"),
    "no-steps-a.log": ("unknown", set(), "No step is logged|once an epoch|not a hang|migrate"),
    "tpu-cancelled.log": ("unhealthy", {"crashed"}, "Failed|before any loss was logged: CancelledError|harmless"),
    "cpu-instead-of-gpu.log": ("unhealthy", {"cpu-fallback"}, "n_gpu: 0|19 minutes a step"),
}


@pytest.mark.parametrize("name", CASES)
def test_logs_shaped_like_public_reports(name):
    health, codes, phrases = CASES[name]
    status = maskwright.status(shared(f"../cases/logs/{name}"))
    assert (status.health, problems(status)) == (health, codes)
    assert not [phrase for phrase in phrases.split("|") if phrase not in everything_said(status)]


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
        assert "to 2.58" in status.verdict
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


def test_overfitting(judge):
    rows = [f"{500 * n},{3 - 0.4 * n:.2f},{2.5 + 0.1 * (n - 2) ** 2:.2f}" for n in range(1, 6)]
    assert problems(judge("\n".join(["step,loss,val_loss", *rows]))) == {"overfitting"}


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
    assert "ChildFailedError" not in everything_said(status)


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
    with pytest.raises(InputError, match="no training steps"):
        judge(content)


def test_the_command_line_and_the_report(tmp_path):
    (tmp_path / "train.log").write_text("\n".join(lines("xlm", "plateau")))
    printed = Command("status", tmp_path).ends(0).stdout
    assert printed.startswith("Not learning (plateau, no-warmup).")
    assert "Read as a log of XLM: 40 training points, from MLM-en, up to step 4,000" in printed
    maskwright.report(tmp_path)
    assert "Not learning" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("unit", ["[", "{", "a ", " ", "1", "a_", "1/", "Exception ignored in"])
def test_a_very_long_line_is_refused_as_no_log(judge, unit):
    with pytest.raises(InputError, match="no training steps"):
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
