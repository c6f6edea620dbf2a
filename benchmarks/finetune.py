"""Fine-tuning: beside the Transformers Trainer, with the defaults, and after `sentibert`."""

import argparse
import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from common import MODELS, data, events, spread, table

import maskwright
from maskwright.hf.load import open_model
from maskwright.tasks import registry
from maskwright.tasks.examples import inspect_file
from maskwright.telemetry.log import Log

MODEL = MODELS["BERT-tiny"]
_AS_THE_TRAINER = {
    "eval_every": 10**9, "fit_head": False, "keep_best": False, "target_mean": 0, "target_std": 1,
    "model.attention_dropout": 0.1,
}  # fmt: skip
Rows = Iterator[list[object]]


def files(name: str, out: Path) -> tuple[Path, Path]:
    if name == "SQuAD":
        articles = json.loads(data("squad/xquad.en.json").read_bytes())["data"]
        for split, part in (("train", articles[:38]), ("dev", articles[38:])):
            (out / f"{split}.json").write_text(json.dumps({"data": part}))
        return out / "train.json", out / "dev.json"
    pattern = {"WNUT-17": "ner/wnut17/{}.conll", "SST-5": "sst/{}.txt"}.get(name, f"glue/{name}/{{}}.tsv")
    return data(pattern.format("train")), data(pattern.format("dev"))


def ours(model: object, name: str, run: Path, **options: Any) -> maskwright.Trained:
    with contextlib.redirect_stderr(io.StringIO()):
        return maskwright.finetune(str(model), *files(name, run.parent), run, **options)


def trainer(run: Path) -> tuple[float, float]:
    """The same examples, tokens, settings and scoring as our run. Returns the main score and the training time."""
    settings = maskwright.Settings.model_validate(events(run, "start")[0]["settings"])
    task_class = registry.task_class(settings.task)
    items = [list(task_class.read(inspect_file(settings, split, Log()), settings)) for split in ("train", "valid")]
    task = task_class(task_class.labels_in(items[0], settings), open_model(str(run), Log()).vocabulary, settings)
    train, valid = map(task.encode, items)

    def features(row: dict[str, np.ndarray]) -> dict[str, Any]:
        labels = row["labels"].tolist()
        targets = {"sequence": {"labels": labels[0]}, "token": {"labels": labels}}
        spans = {"start_positions": labels[0], "end_positions": labels[-1]}
        return {
            "input_ids": row["ids"].tolist(),
            "token_type_ids": row.get("segments", 0 * row["ids"]).tolist(),
        } | targets.get(task.head, spans)

    transformers.set_seed(settings.seed)
    kind = {"sequence": "SequenceClassification", "token": "TokenClassification", "span": "QuestionAnswering"}[
        task.head
    ]
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(MODEL, num_labels=len(task.labels))
    collator = (
        transformers.DataCollatorForTokenClassification
        if task.head == "token"
        else transformers.DataCollatorWithPadding
    )
    arguments = transformers.TrainingArguments(
        str(run / "trainer"), per_device_train_batch_size=settings.batch_size, per_device_eval_batch_size=64,
        max_steps=events(run, "step")[-1]["step"], learning_rate=settings.lr,
        warmup_steps=events(run, "plan")[0]["warmup_ends"],
        weight_decay=settings.optimizer.weight_decay, seed=settings.seed, save_strategy="no", logging_strategy="no",
        report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    peer = transformers.Trainer(
        model,
        arguments,
        collator(transformers.AutoTokenizer.from_pretrained(run / "model")),
        list(map(features, train.rows)),
    )
    peer.remove_callback(transformers.PrinterCallback)
    began = time.monotonic()
    peer.train()
    seconds = time.monotonic() - began
    output = peer.predict(list(map(features, valid.rows))).predictions
    logits = np.stack(output, -1) if task.head == "span" else output[:, None] if task.head == "sequence" else output
    return next(iter(task.score(train, valid, task.decode(valid, list(logits))).values())), seconds


def beside_the_trainer(out: Path, seeds: int) -> Rows:
    for name, steps in (("SST-2", 600), ("STS-B", 300), ("WNUT-17", 300), ("SQuAD", 60)):
        results = []
        for seed in range(seeds):
            run = out / f"{name}-{seed}"
            metric, score = next(
                iter(ours(MODEL, name, run, steps=steps, seed=seed, set=_AS_THE_TRAINER).metrics.items())
            )
            results.append((score, events(run, "step")[-1]["time"] - events(run, "plan")[0]["time"], *trainer(run)))
        scores, seconds, peer_scores, peer_seconds = map(list, zip(*results, strict=True))
        speed = f"{sum(peer_seconds) / sum(seconds):.1f} times as fast"
        yield [f"{name}, {steps} steps", metric, spread(scores), f"Trainer: {spread(peer_scores)}; {speed}"]


def defaults(out: Path, _seeds: int) -> Rows:
    for name, metric in (("SST-2", "accuracy"), ("SST-5", "root_accuracy")):
        result = ours(MODEL, name, out / f"{name}-defaults")
        yield [
            f"{name}, defaults",
            metric,
            f"{result.metrics[metric]:.3f}",
            f"commonest label: {result.baselines[metric]:.3f}",
        ]


def sentibert(out: Path, _seeds: int) -> Rows:
    with contextlib.redirect_stderr(io.StringIO()):
        maskwright.pretrain(data("sst/train.txt"), out / "senti", recipe="sentibert", from_=MODEL, epochs=1)
    senti, plain = (
        ours(model, "SST-5", out / f"phrases-{n}", epochs=1).metrics["phrase_accuracy"]
        for n, model in enumerate((out / "senti", MODEL))
    )
    yield [
        "SST phrases, 1 epoch, after 1 of `sentibert`",
        "phrase_accuracy",
        f"{senti:.3f}",
        f"plain BERT: {plain:.3f}",
    ]


PARTS: dict[str, Callable[[Path, int], Rows]] = {
    part.__name__: part for part in (beside_the_trainer, defaults, sentibert)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="keep the runs here; finished ones are not repeated")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        folder.mkdir(exist_ok=True)
        table(
            ["Task", "Score", "Maskwright", "Against"],
            (row for part in options.only for row in PARTS[part](folder, options.seeds)),
        )
