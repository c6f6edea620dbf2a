"""The race's peer: a small ModernBERT in the Transformers Trainer.

It gets pre-tokenized, unpadded rows, sparse prediction, fused AdamW, and a schedule that decays fully in its time.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import peer_kernels
import torch
import transformers
from scoring import cut, windows

from maskwright.data.corpus.store import open_corpus


class Clock(transformers.TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.seconds, self.began = seconds, 0.0

    def progress(self) -> float:
        return (time.monotonic() - self.began) / self.seconds if self.began else 0.0

    def rate(self, _step: int) -> float:
        return max(0.0, min(self.progress() / 0.06, 1.0, (1 - self.progress()) / 0.5))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, _arguments: Any, _state: Any, control: Any, **__: Any) -> None:
        control.should_training_stop = self.progress() >= 1


class Rows(torch.utils.data.Dataset):
    def __init__(self, ids: torch.Tensor) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        return {"input_ids": self.ids[index].tolist()}


def corpus_windows(tokenizer: Any, corpus: Path) -> torch.Tensor:
    """Cut the training tokens of a prepared corpus into rows."""
    return cut(tokenizer, torch.tensor(open_corpus(corpus).train[0].tokens.astype("int64")))


def train(
    text: Path,
    tokenizer_folder: Path,
    seconds: float,
    out: Path,
    lr: float,
    batch: int,
    width: int,
    bits: int,
    onednn: int,
) -> int:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    cls, sep = tokenizer.cls_token_id, tokenizer.sep_token_id
    config = transformers.ModernBertConfig(
        vocab_size=len(tokenizer), hidden_size=width, num_hidden_layers=2, num_attention_heads=max(2, width // 64),
        intermediate_size=3 * width // 2, sparse_prediction=True, pad_token_id=tokenizer.pad_token_id,
        bos_token_id=cls, cls_token_id=cls, eos_token_id=sep, sep_token_id=sep, **peer_kernels.choose(onednn),
    )  # fmt: skip
    model, clock = transformers.ModernBertForMaskedLM(config), Clock(seconds)
    arguments = transformers.TrainingArguments(
        str(out), per_device_train_batch_size=batch, max_steps=10**9, save_strategy="no", logging_strategy="no",
        report_to=[], disable_tqdm=True, dataloader_pin_memory=torch.cuda.is_available(), bf16=bits == 16,
        use_cpu=not torch.accelerator.is_available(),
    )  # fmt: skip
    model.to(arguments.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    trainer = transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3),
        Rows(corpus_windows(tokenizer, text) if text.is_dir() else windows(tokenizer, text)),
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate)),
        callbacks=[clock],
    )
    trainer.train()
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    return int(trainer.state.global_step) * batch * 128


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"text": Path, "tokenizer_folder": Path, "seconds": float, "out": Path, "lr": float, "batch": int}
    for name, kind in (kinds | {"width": int, "bits": int, "onednn": int}).items():
        parser.add_argument(name, type=kind)
    print(train(**vars(parser.parse_args())))
