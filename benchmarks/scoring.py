"""The race's measure, taken in stock Transformers: the loss at 19 fixed masks in each of 512 windows of 126 tokens."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers

_WINDOW, _TARGETS, _ROWS = 126, 19, 512


def windows(tokenizer: Any, text: Path) -> torch.Tensor:
    lines = tokenizer(text.read_text(encoding="utf-8").split("\n"), add_special_tokens=False, verbose=False)
    return cut(tokenizer, torch.tensor([token for line in lines["input_ids"] for token in line]))


def cut(tokenizer: Any, ids: torch.Tensor) -> torch.Tensor:
    body = ids[: len(ids) // _WINDOW * _WINDOW].view(-1, _WINDOW)
    ends = [torch.full((len(body), 1), token) for token in (tokenizer.cls_token_id, tokenizer.sep_token_id)]
    return torch.cat([ends[0], body, ends[1]], dim=1)


def _sample(tokenizer: Any, text: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows that are scored, and the positions to mask in each."""
    rows = windows(tokenizer, text)
    rows = rows[:: max(1, len(rows) // _ROWS)][:_ROWS]
    draw = random.Random(0).random
    return rows, torch.tensor([sorted(range(1, _WINDOW + 1), key=lambda _: draw())[:_TARGETS] for _ in rows])


@torch.no_grad()
def score(folder: Path, text: Path) -> float:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder, dtype=torch.float32).eval()
    rows, picks = _sample(tokenizer, text)
    masked = rows.scatter(1, picks, tokenizer.mask_token_id)
    targets = rows.gather(1, picks)
    total = 0.0
    for row, pick, target in zip(masked.split(16), picks.split(16), targets.split(16), strict=True):
        logits = model(input_ids=row).logits[torch.arange(len(row))[:, None], pick]
        total += float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum"))
    return total / targets.numel()


def baseline(folder: Path, train: Path, valid: Path) -> float:
    """Return the score of guessing from the training text's token frequencies, with add-one smoothing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    counts = windows(tokenizer, train)[:, 1:-1].flatten().bincount(minlength=len(tokenizer)) + 1
    rows, picks = _sample(tokenizer, valid)
    return float(-(counts / counts.sum()).log()[rows.gather(1, picks)].mean())
