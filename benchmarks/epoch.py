"""The seconds that an epoch of fine-tuning takes, through `maskwright finetune` and in the Transformers Trainer.

Both train on the same rows, for as many epochs, in fp32. The Trainer has pre-tokenized, length-grouped batches, fused
AdamW, no attention dropout, and no logging, saving or validation. Our time includes all three.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import labelled
import pandas as pd
import peer_kernels
from common import MASKWRIGHT, MODELS, events, measure, once, table

# The Trainer's learning rate, and the epochs of both.
SETTINGS = {"MiniLM": (3e-4, 2), "BERT-tiny": (1e-3, 6)}


def ours(model: str, train: Path, test: Path, epochs: int, run: Path) -> dict[str, float]:
    """Validation is on a few training rows, so that none is held out and the test file chooses nothing."""
    valid = run.with_suffix(".jsonl")
    valid.write_text("".join(train.read_text().splitlines(keepends=True)[::10]))
    flags = ["--train", train, "--valid", valid, "--epochs", epochs, "--device", "cpu", "--out", run]
    measure(*MASKWRIGHT, "finetune", model, *flags)
    scored = json.loads(measure(*MASKWRIGHT, "evaluate", run / "model", test, "--json").stdout)
    first, *_, last = events(run, "step")
    seconds = (last["time"] - first["time"]) * last["step"] / (last["step"] - 1)
    return {"seconds": seconds / epochs, "accuracy": scored["metrics"]["accuracy"]}


def trainer(
    model: str, train: Path, test: Path, epochs: int, lr: float, frozen_words: bool, onednn: bool
) -> dict[str, float]:
    import transformers

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tables = [pd.read_json(path, lines=True, dtype=False) for path in (train, test)]
    names = sorted(set(tables[0]["label"]))
    known, unseen = (
        [{"input_ids": tokenizer(text).input_ids, "labels": names.index(label)} for text, label in each.to_numpy()]
        for each in tables
    )
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=len(names), attention_probs_dropout_prob=0.0, **peer_kernels.choose(onednn)
    )
    classifier.get_input_embeddings().requires_grad_(not frozen_words)
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), per_device_train_batch_size=32, num_train_epochs=epochs, learning_rate=lr,
        warmup_steps=0.1, train_sampling_strategy="group_by_length", optim="adamw_torch_fused", save_strategy="no",
        logging_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False, use_cpu=True,
    )  # fmt: skip
    peer = transformers.Trainer(classifier, arguments, transformers.DataCollatorWithPadding(tokenizer), known)
    began = time.monotonic()
    peer.train()
    seconds = time.monotonic() - began
    predicted = peer.predict(unseen)
    accuracy = statistics.fmean(predicted.predictions.argmax(-1) == predicted.label_ids)
    return {"seconds": seconds / epochs, "accuracy": accuracy}


def in_own_process(*job: object) -> dict[str, float]:
    return json.loads(measure(sys.executable, __file__, "--peer", json.dumps(job)).stdout.splitlines()[-1])


def one_round(name: str, train: Path, test: Path, onednn: bool, stem: Path) -> dict[str, dict[str, float]]:
    lr, epochs = SETTINGS[name]
    results = {"Maskwright": once(Path(f"{stem}.json"), partial(ours, MODELS[name], train, test, epochs, stem))}
    for who, frozen_words in (("Trainer", False), ("Trainer, words frozen", True)):
        compute = partial(in_own_process, MODELS[name], str(train), str(test), epochs, lr, frozen_words, onednn)
        results[who] = once(Path(f"{stem}-{frozen_words}-{onednn}.json"), compute)
    return results


def rows(out: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    train, test = labelled.files("Banking77", out / "data", choosing=False)
    for name in options.models:
        # The trainers take turns, since a shared machine's speed drifts by more than their difference.
        rounds = [one_round(name, train, test, options.onednn, out / f"{name}-{at}") for at in range(options.rounds)]
        for who in rounds[0]:
            seconds, accuracy = (
                statistics.median(each[who][key] for each in rounds) for key in ("seconds", "accuracy")
            )
            leads = [each[who]["seconds"] / each["Maskwright"]["seconds"] for each in rounds]
            lead = f"{statistics.median(leads):.2f}× ({min(leads):.2f} to {max(leads):.2f})"
            yield [name, who, f"{seconds:.2f}", f"{accuracy:.3f}", "" if who == "Maskwright" else lead]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="of which the table gives the median")
    parser.add_argument("--out", type=Path, help="keep the results here; none is made twice")
    parser.add_argument("--peer", type=json.loads, help=argparse.SUPPRESS)
    peer_kernels.add_flag(parser)
    options = parser.parse_args()
    if options.peer:
        print(json.dumps(trainer(*options.peer)))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        table(
            ["Model", "Trainer", "Seconds an epoch", "Accuracy", "Our lead"],
            rows(options.out or Path(scratch), options),
        )
