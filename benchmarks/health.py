"""The health checks on real runs: no warning on a healthy one, the right one on a sick one, and what they cost."""

import argparse
import contextlib
import io
import json
import random
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from common import MODELS, data, events, table

import maskwright
from maskwright import recipes
from maskwright.config.tasks import TASKS
from maskwright.health import checks
from maskwright.health.divergence import DivergenceDetector
from maskwright.telemetry.events import Step, decode
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

SMALL = {"size": "tiny", "seq_len": 64, "batch_size": 8, "steps": 300}
ORIGINAL = {"fast.neighbour_init": False, "fast.cooccurrence_init": False}
DEEP = ORIGINAL | {"model.layers": 8, "model.width": 64, "model.heads": 2}
MINILM = MODELS["MiniLM"]
FINETUNING = {"epochs": 4, "batch_size": 16, "seq_len": 64}
# A run that diverges gets one of these, by whether its loss stays finite.
DIVERGED = ("collapse", "non-finite")
# A fine-tuned model that has learned nothing gets one of these.
NOT_LEARNED = ("below-baseline", "constant-predictions")
# True of these small models, their data and a shared machine, and no sign that training has gone wrong.
BESIDE_THE_POINT = ("slowdown", "truncated", "duplicates")


class Case(NamedTuple):
    """A run, the findings of which one is due (none if it is healthy), and its options."""

    name: str
    text: Path
    due: tuple[str, ...]
    options: dict[str, Any]


def pretraining_cases(folder: Path) -> Iterator[Case]:
    english = folder / "english"
    maskwright.prepare(data("../race/valid.txt"), english, tokenizer="wordpiece")
    shuffled, shuffled_trees = shuffled_words(folder)
    # The second phase's learning rate wrecks what the first has learned.
    phases = [{"share": 3}, {"share": 2, "lr": 0.2, "warmup": 5}]
    wreck = {"steps": 260, "set": {"phases": phases, "max_rollbacks": 0}}
    for recipe in recipes.names():
        if recipe == "embed":  # its crops overlap, so it learns even from shuffled words
            options: dict[str, Any] = {"recipe": recipe, "batch_size": 16, "steps": 150}
            yield Case("embed, English", english, (), options)
            yield Case("embed, learning rate raised at step 156", english, DIVERGED, options | wreck)
            continue
        reads_trees = recipe == "sentibert"
        text = data("sst/dev.txt") if reads_trees else english
        options = {"recipe": recipe}
        if reads_trees:
            options |= {"vocab_size": 1000, "batch_size": 16}
        if recipe == "albert":  # with 512 tokens a step, LAMB truly is still on the plateau at step 300
            options |= {"batch_size": 32}
        yield Case(f"{recipe}, English", text, (), options)
        yield Case(f"{recipe}, learning rate raised at step 156", text, DIVERGED, options | wreck)
        if reads_trees:
            options = {"recipe": recipe, "tokenizer": data("../race/vocab.txt")}
            yield Case(f"{recipe}, shuffled words", shuffled_trees, ("plateau",), options)
        else:
            yield Case(f"{recipe}, shuffled words", shuffled, ("plateau",), {"recipe": recipe})
    yield Case("modern mini", english, (), {"size": "mini", "steps": 150})
    yield Case("modern, German", data("parallel/train.de"), (), {})
    yield Case("modern, Hindi", data("scripts/hi.txt"), (), {})
    yield Case("roberta, Russian", data("scripts/ru.txt"), (), {"recipe": "roberta"})
    yield Case("bert, Chinese", data("scripts/zh.txt"), (), {"recipe": "bert"})
    yield Case("modern, warm-up of 2,000 steps in 500", english, (), {"warmup": 2000, "steps": 500})
    yield Case("bert, warm-up of 450 steps in 500", english, (), {"recipe": "bert", "warmup": 450, "steps": 500})
    for recipe in ("bert", "roberta", "xlm"):
        options = {"recipe": recipe, "set": DEEP, "warmup": 0, "lr": 0.02}
        yield Case(f"{recipe}, 8 layers, original start, no warm-up", english, ("plateau",), options)


def shuffled_words(folder: Path) -> tuple[Path, Path]:
    """Return one-token words in random order: as a corpus, and as a file of trees."""
    vocabulary = data("../race/vocab.txt")
    pieces = set(vocabulary.read_text(encoding="utf-8").split())
    text = data("../race/train.txt").read_text(encoding="utf-8").lower()
    words = [word for word in text.split() if word in pieces and word.isalpha()]
    random.Random(0).shuffle(words)
    sentences = [words[at : at + 20] for at in range(0, len(words) - 20, 20)]
    lines = [" ".join(each) + " ." + "\n" * (number % 10 == 0) for number, each in enumerate(sentences)]
    maskwright.prepare(written(folder / "shuffled.txt", lines), folder / "shuffled", tokenizer=vocabulary)
    trees = ["(2 " + " ".join(f"(2 {word})" for word in each) + ")" for each in sentences[:5000]]
    return folder / "shuffled", written(folder / "shuffled-trees.txt", trees)


def written(path: Path, lines: list[str]) -> Path:
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def labelled_data(folder: Path) -> dict[str, tuple[Path, Path]]:
    """Return a training and a validation file for each fine-tuning task."""

    def lines(name: str) -> list[str]:
        return data(name).read_text(encoding="utf-8").splitlines()

    def tagged(caption: str) -> str:
        """Tag the word after each article, which a tiny model can learn only from the context."""
        pairs = pairwise(["", *caption.split()])
        return "".join(f"{word} {'B-X' if before.lower() in ('a', 'the') else 'O'}\n" for before, word in pairs)

    def tree(words: list[str]) -> str:
        """Split a caption in halves; a phrase is positive if it has an article. SST's labels take a larger model."""
        label = 3 if {"a", "the"} & {word.lower() for word in words} else 2
        half = len(words) // 2
        inside = f"{tree(words[:half])} {tree(words[half:])}" if half else words[0].strip("()") or "-"
        return f"({label} {inside})"

    articles = json.loads(data("squad/xquad.en.json").read_text(encoding="utf-8"))["data"]
    trees = [tree(caption.split()) for caption in lines("parallel/val.en")]
    captions = [tagged(caption) for caption in lines("parallel/val.en")]
    words = ("man", "woman", "dog", "shirt")
    topics = [f"{line}\t{[word for word in words if word in line.split()]}" for line in lines("parallel/val.en")]
    similar = written(folder / "pairs.tsv", lines("glue/STS-B/train.tsv")[:2000])
    return {
        "multilabel": (
            written(folder / "topics.tsv", ["text\tlabels", *topics[:700]]),
            written(folder / "more-topics.tsv", ["text\tlabels", *topics[700:]]),
        ),
        "embed": (similar, data("glue/STS-B/dev.tsv")),
        "classify": (written(folder / "reviews.tsv", lines("glue/SST-2/train.tsv")[:4000]), data("glue/SST-2/dev.tsv")),
        "regress": (similar, data("glue/STS-B/dev.tsv")),
        "tag": (written(folder / "train.conll", captions[:700]), written(folder / "valid.conll", captions[700:])),
        "answer": (
            written(folder / "train.json", [json.dumps({"data": articles[:32]})]),
            written(folder / "valid.json", [json.dumps({"data": articles[32:]})]),
        ),
        "phrases": (written(folder / "train.txt", trees[:700]), written(folder / "valid.txt", trees[700:])),
    }


def finetuning_cases(folder: Path) -> Iterator[Case]:
    files = labelled_data(folder)
    for task in TASKS:
        train_file, valid_file = files[task]
        options = {"task": task, "valid": valid_file} | ({"seq_len": 192} if task == "answer" else {})
        if task in ("classify", "regress"):
            # On real labels, a model of 300 steps can end within noise of TF-IDF, where neither verdict is wrong.
            weak = options | {"epochs": 1, "set": {"random_weights": True}}
            yield Case(f"{task}, fine-tuned from random weights", train_file, ("below-tfidf",), weak)
            yield Case(f"{task}, fine-tuned from MiniLM", train_file, (), options | {"model": MINILM})
        else:
            yield Case(f"{task}, fine-tuned", train_file, (), options)
        if task == "embed":  # even untrained, its vectors are alike for texts that share words
            wrecked = options | {"lr": 10, "epochs": None, "steps": 100, "set": {"keep_best": False}}
            due = (*DIVERGED, *NOT_LEARNED, "worse-than-start")
            yield Case("embed, fine-tuned at a learning rate of 10", train_file, due, wrecked)
            continue
        frozen = options | {"lr": 1e-9, "epochs": None, "steps": 100, "batch_size": 2, "set": {"fit_head": False}}
        # A random direction in trained features can truly correlate with the target, which beats the trivial answer.
        due = (*NOT_LEARNED, "below-tfidf") if task == "regress" else NOT_LEARNED
        yield Case(f"{task}, fine-tuned at a learning rate of 1e-9", train_file, due, frozen)


def train(case: Case, run: Path) -> dict[str, int]:
    """Return the step at which each warning or error was first given."""
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            model = run.with_name("pretrained")
            if "task" in case.options or case.options.get("recipe") == "embed":
                maskwright.pretrain(run.with_name("english"), model, **SMALL)
            if "task" in case.options:
                maskwright.finetune(train=case.text, out=run, **FINETUNING | {"model": model} | case.options)
            elif case.options.get("recipe") == "embed":
                maskwright.pretrain(case.text, run, from_=model, **case.options)
            else:
                maskwright.pretrain(case.text, run, **SMALL | case.options)
        except maskwright.InputError:
            raise
        except maskwright.MaskwrightError:
            pass  # a run that collapses fails, and its log says why
    found = [event for event in events(run, "finding") if event["severity"] != "info"]
    return {event["code"]: event["step"] or 0 for event in reversed(found) if event["code"] not in BESIDE_THE_POINT}


def with_printed_fix(run: Path, options: dict[str, Any]) -> dict[str, Any]:
    fix = next(found.fix for found in maskwright.status(run).findings if found.code == "plateau")
    words, fixed = shlex.split(fix[fix.index("--") :]), options | {"set": dict(options["set"])}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        if flag == "--set":
            fixed["set"] |= dict([value.split("=")])
        else:
            fixed[flag[2:].replace("-", "_")] = value
    return fixed


def cost_share(run: Path) -> float:
    """All that the checks do for this run's events, against the time that its steps took."""
    recorded = [event for line in (run / "events.jsonl").read_text().splitlines() if (event := decode(line))]
    history, log, watch = History(), Log(), DivergenceDetector()
    log.listeners += [history.add, checks.monitor(history, log)]
    began = time.perf_counter()
    for event in recorded:
        log.emit(event)
        if isinstance(event, Step):
            watch.observe(event.step, event.loss, 7.0)
    return (time.perf_counter() - began) / (history.steps[-1].time - history.steps[0].time)


def results(folder: Path, only: str, mistakes: list[str]) -> Iterator[list[object]]:
    pending = [case for case in (*pretraining_cases(folder), *finetuning_cases(folder)) if re.search(only, case.name)]
    while pending:
        case = pending.pop(0)
        run = Path(tempfile.mkdtemp(dir=folder))
        given = train(case, run)
        status = maskwright.status(run)
        if case.due:
            right = not given.keys().isdisjoint(case.due) and status.health == "unhealthy"
        else:
            right = not given and status.health == "healthy"
        if not right:
            mistakes.append(case.name)
        warnings = ", ".join(f"{code} at {step}" for code, step in reversed(given.items()))
        yield [case.name, status.verdict, warnings, f"{cost_share(run):.2%}", "yes" if right else "NO"]
        if case.name.startswith("bert, 8 layers") and right:
            pending.insert(
                0, Case("the same, with the printed fix", case.text, (), with_printed_fix(run, case.options))
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="runs whose name matches this pattern")
    mistakes: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Run", "Verdict", "Warnings, at step", "Cost of the checks", "Right"]
        table(header, results(Path(scratch), parser.parse_args().only, mistakes))
    sys.exit(f"Wrong: {mistakes}" if mistakes else 0)
