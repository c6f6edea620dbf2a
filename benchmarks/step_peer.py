"""The Transformers Trainer on the model, batch and masking rate of a Maskwright run. Prints its speed as JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import peer_kernels
import torch
import transformers
from common import events

_MOST_STEPS = 200


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())


def pretraining(run: Path, settings: dict[str, Any], tokenizer: Any) -> tuple[Any, Any, list[dict[str, Any]]]:
    """Return the model, the collator and the examples."""
    config = transformers.AutoConfig.from_pretrained(run / "model")
    if config.model_type == "modernbert":
        config.sparse_prediction = True
    rows = torch.randint(6, len(tokenizer), (settings["steps"] * settings["batch_size"], settings["seq_len"]))
    return (
        transformers.AutoModelForMaskedLM.from_config(config),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=settings["objective"]["mask_rate"]),
        [{"input_ids": row} for row in rows.tolist()],
    )


def classifying(run: Path, settings: dict[str, Any], tokenizer: Any) -> tuple[Any, Any, list[dict[str, Any]]]:
    """The same, for a file of texts and class numbers. Lengths are rounded up, so that few shapes are compiled."""
    _, *rows = (line.split("\t") for line in Path(settings["text"][0]).read_text().splitlines())
    return (
        # On a GPU it would fetch kernels from the Hub, and this must run offline.
        transformers.AutoModelForSequenceClassification.from_pretrained(run / "model", use_kernels=False),
        transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=64),
        [{"input_ids": tokenizer(text).input_ids, "labels": int(label)} for text, label in rows],
    )


def train(run: Path, micro_batch: int, compile_mode: str | None, onednn: bool) -> dict[str, Any]:
    settings, on_gpu = events(run, "start")[0]["settings"], torch.cuda.is_available()
    settings["steps"] = min(settings["steps"], _MOST_STEPS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    model, collator, examples = (classifying if settings["task"] else pretraining)(run, settings, tokenizer)
    if options := peer_kernels.choose(onednn):
        model.set_attn_implementation(options["attn_implementation"])
    arguments = transformers.TrainingArguments(
        str(run / "trainer"), per_device_train_batch_size=micro_batch, max_steps=settings["steps"],
        gradient_accumulation_steps=settings["batch_size"] // micro_batch, bf16=on_gpu, torch_compile_mode=compile_mode,
        dataloader_num_workers=4 * on_gpu, dataloader_pin_memory=on_gpu, save_strategy="no", logging_strategy="no",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    stopwatch = Stopwatch()
    transformers.Trainer(model, arguments, collator, examples, callbacks=[stopwatch]).train()
    return {"times": stopwatch.times, "device_memory": torch.cuda.max_memory_allocated() if on_gpu else 0}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("micro_batch", type=int)
    parser.add_argument("--compile-mode", choices=["default", "reduce-overhead"], help="the second uses CUDA graphs")
    peer_kernels.add_flag(parser)
    print(json.dumps(train(**vars(parser.parse_args()))))
