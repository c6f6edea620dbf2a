"""Trains healthy, stuck and diverging models with the Transformers Trainer, and judges each from all of its logs."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from common import data, table

import maskwright

SEQ_LEN = 32
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128, "num_hidden_layers": 2}
# The finding that is due (None if healthy), and the Trainer's arguments.
RUNS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "healthy": (None, {"learning_rate": 3e-3, "warmup_steps": 50, "max_steps": 1200}),
    "stuck": ("plateau", {"learning_rate": 2e-2, "lr_scheduler_type": "constant", "max_steps": 600}),
    "diverged": ("non-finite", {"learning_rate": 1e4, "max_grad_norm": 0, "optim": "sgd", "max_steps": 200}),
}


def train(name: str, out: Path) -> None:
    """Run the Trainer on English captions, and leave its console text, state and TensorBoard file in `out`."""
    lines = data("parallel/train.en").read_text(encoding="utf-8").splitlines()
    tokenizer = transformers.BertTokenizer().train_new_from_iterator(lines, 2000)
    rows = [{"input_ids": ids} for ids in tokenizer(lines, truncation=True, max_length=SEQ_LEN)["input_ids"]]
    transformers.set_seed(0)
    if name == "healthy":
        ids = {f"{kind}_token_id": tokenizer.sep_token_id for kind in ("bos", "eos", "cls", "sep")}
        # A narrow window finds the neighbouring words within a minute's training.
        narrow = {"local_attention": 2, "layer_types": ["sliding_attention"] * 2}
        config = transformers.ModernBertConfig(vocab_size=len(tokenizer), pad_token_id=0, **narrow, **ids, **SHAPE)
    else:
        config = transformers.BertConfig(vocab_size=len(tokenizer), **SHAPE)
    arguments = transformers.TrainingArguments(
        str(out),
        per_device_train_batch_size=16,
        logging_steps=25,
        eval_strategy="steps",
        eval_steps=200,
        save_strategy="no",
        report_to="tensorboard",
        disable_tqdm=False,
        use_cpu=True,
        **RUNS[name][1],
    )
    out.mkdir(parents=True)
    with (
        (out / "console.log").open("w", encoding="utf-8") as console,
        contextlib.redirect_stdout(console),
        contextlib.redirect_stderr(console),
    ):
        trainer = transformers.Trainer(
            transformers.AutoModelForMaskedLM.from_config(config),
            arguments,
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
            train_dataset=rows[200:],
            eval_dataset=rows[:200],
        )
        trainer.train()
        trainer.save_state()


def results(folder: Path, mistakes: list[str]) -> Iterator[list[object]]:
    for name, (due, _) in RUNS.items():
        out = folder / name
        if not out.exists():
            train(name, out)
        for log in ("console.log", "trainer_state.json", "runs"):
            status = maskwright.status(out / log)
            given = [finding.code for finding in status.findings if finding.severity != "info"]
            right = due in given if due else status.health == "healthy"
            if not right:
                mistakes.append(f"{name}/{log}")
            yield [name, log, status.verdict, "yes" if right else "NO"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the logs; those already in it are not made again")
    mistakes: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        table(["Run", "Log", "Verdict", "Right"], results(parser.parse_args().keep or Path(scratch), mistakes))
    sys.exit(f"Wrong: {mistakes}" if mistakes else 0)
