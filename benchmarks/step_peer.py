"""The Transformers Trainer on the model, batch and masking rate of a Maskwright run. Prints its speed as JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from common import events


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())


def train(run: Path, micro_batch: int, compiled: bool) -> dict[str, Any]:
    settings, on_gpu = events(run, "start")[0]["settings"], torch.cuda.is_available()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    config = transformers.AutoConfig.from_pretrained(run / "model")
    if config.model_type == "modernbert":
        config.sparse_prediction = True
    rows = torch.randint(6, len(tokenizer), (settings["steps"] * settings["batch_size"], settings["seq_len"]))
    arguments = transformers.TrainingArguments(
        str(run / "trainer"), per_device_train_batch_size=micro_batch, max_steps=settings["steps"],
        gradient_accumulation_steps=settings["batch_size"] // micro_batch, bf16=on_gpu, torch_compile=compiled,
        dataloader_num_workers=4 * on_gpu, dataloader_pin_memory=on_gpu, save_strategy="no", logging_strategy="no",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    stopwatch = Stopwatch()
    transformers.Trainer(
        transformers.AutoModelForMaskedLM.from_config(config),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=settings["objective"]["mask_rate"]),
        [{"input_ids": row} for row in rows.tolist()],
        callbacks=[stopwatch],
    ).train()
    return {"times": stopwatch.times, "device_memory": torch.cuda.max_memory_allocated() if on_gpu else 0}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("micro_batch", type=int)
    parser.add_argument("--compiled", action="store_true")
    print(json.dumps(train(**vars(parser.parse_args()))))
