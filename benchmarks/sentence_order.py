"""How hard sentence order is: our `albert`, stock ALBERT on the same rows, the published model, and counted words."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from common import data, events, once, table
from quality_pretraining import pretrained
from scipy import sparse
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from maskwright.config.schema import Settings
from maskwright.data.corpus.store import Partition, open_corpus
from maskwright.data.sampling.masking import Masker
from maskwright.data.sampling.streams import streams

PUBLISHED = "albert/albert-base-v2"
_SCORED_ROWS = 4000
_PUBLISHED_ROWS = 600
_COUNTED_PAIRS = 100_000
# The rate at which the Trainer does best on a model of this width in the race.
_STOCK_RATE = 2e-3


def pair_rows(run: Path, split: str, numbers: np.ndarray, masked: bool = False) -> dict[str, torch.Tensor]:
    """Return rows as the run built them, without those that have a single sentence."""
    settings = Settings.model_validate(events(run, "start")[0]["settings"])
    corpus = open_corpus(run / "corpus")
    (stream,) = streams(getattr(corpus, split), settings, in_pairs=True)
    rows = stream.rows(numbers, settings.seq_len, corpus.vocabulary, settings.seed, [])
    if masked:
        rows = Masker(corpus.vocabulary, settings.objective, corpus.counts)(rows, numbers, settings.seed)
    return {name: torch.from_numpy(values[rows["pair_labels"] >= 0]) for name, values in rows.items()}


def encode(model: transformers.AlbertForPreTraining, rows: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return model.albert(rows["ids"], (rows["documents"] > 0).long(), rows["segments"]).to_tuple()


@torch.no_grad()
def accuracy(model: transformers.AlbertForPreTraining, run: Path) -> list[float]:
    rows = pair_rows(run, "valid", np.arange(_SCORED_ROWS))
    parts = ({name: values[at : at + 50] for name, values in rows.items()} for at in range(0, len(rows["ids"]), 50))
    logits = torch.cat([model.eval().sop_classifier(encode(model, part)[1]) for part in parts])
    return [float((logits.argmax(1) == rows["pair_labels"]).float().mean()), len(logits)]


def ours(run: Path) -> list[float]:
    return accuracy(transformers.AlbertForPreTraining.from_pretrained(run / "model"), run)


def stock_loss(model: transformers.AlbertForPreTraining, rows: dict[str, torch.Tensor]) -> torch.Tensor:
    states, pooled = encode(model, rows)
    is_target = rows["targets"] >= 0
    hidden = states.take_along_dim(rows["target_positions"][..., None], 1)[is_target]
    of_words = F.cross_entropy(model.predictions(hidden), rows["targets"][is_target])
    return of_words + F.cross_entropy(model.sop_classifier(pooled), rows["pair_labels"])


def stock(run: Path) -> list[float]:
    """Train Transformers' class, with its own first weights and AdamW, on the same rows and at equal precision."""
    torch.manual_seed(0)
    model = transformers.AlbertForPreTraining(transformers.AutoConfig.from_pretrained(run / "model")).train()
    start = events(run, "start")[0]
    steps, batch = events(run, "step")[-1]["step"], start["settings"]["batch_size"]
    optimizer = torch.optim.AdamW(
        model.parameters(), _STOCK_RATE * 128 / model.config.hidden_size, (0.9, 0.98), fused=True
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 16, steps)
    for first in range(0, steps * batch, 100 * batch):
        chunk = pair_rows(run, "train", np.arange(first, min(first + 100 * batch, steps * batch)), masked=True)
        for parts in zip(
            *(values.tensor_split(min(100, steps - first // batch)) for values in chunk.values()), strict=True
        ):
            with torch.autocast("cpu", enabled=start["precision"] == "bf16"):
                loss = stock_loss(model, dict(zip(chunk, parts, strict=True)))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return accuracy(model, run)


@torch.no_grad()
def published(run: Path) -> list[float]:
    """Its files lack the head for sentence order, so one is fitted on its pooler, and cross-validated."""
    rows = pair_rows(run, "valid", np.arange(_PUBLISHED_ROWS))
    decode = open_corpus(run / "corpus").vocabulary.tokenizer.decode
    tokenizer, model = (
        kind.from_pretrained(PUBLISHED) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    pooled = []
    for ids, segments in zip(rows["ids"], rows["segments"], strict=True):
        texts = (decode(ids[segments == side].tolist()) for side in (0, 1))
        pooled.append(model(**tokenizer(*texts, return_token_type_ids=True, return_tensors="pt")).pooler_output[0])
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.01))
    return [float(cross_val_score(head, torch.stack(pooled).numpy(), rows["pair_labels"].numpy()).mean()), len(pooled)]


def bags(part: Partition, size: int, length: int) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return how two runs of whole sentences within a length differ in their words, and whether they are swapped.

    Every sentence is as likely to open a pair. One that is drawn by its tokens is longer than the next, which would
    give the order away.
    """
    draw = np.random.default_rng(0)
    tokens, sentences, documents = (array[:] for array in (part.tokens, part.sentences, part.documents))
    first = draw.integers(len(sentences) - 1, size=_COUNTED_PAIRS)
    ends = np.minimum(sentences[first] + length - 3, documents[documents.searchsorted(sentences[first], "right")])
    last = sentences.searchsorted(ends, "right") - 1
    first, last = first[last - first > 1], last[last - first > 1]
    middle = draw.integers(first + 1, last)

    def bag(starts: np.ndarray, ends: np.ndarray) -> sparse.csr_matrix:
        words = np.concatenate([tokens[start:end] for start, end in zip(starts, ends, strict=True)]).astype(np.int32)
        counts = ends - starts
        return sparse.csr_matrix((np.repeat(counts**-0.5, counts), words, [0, *counts.cumsum()]), (len(counts), size))

    signs = draw.choice([-1.0, 1.0], len(first))
    a, b = bag(sentences[first], sentences[middle]), bag(sentences[middle], sentences[last])
    return sparse.diags(signs) @ (a - b), signs


def counted(run: Path, length: int) -> list[float]:
    corpus = open_corpus(run / "corpus")
    train, valid = (bags(split[0], corpus.vocabulary.size, length) for split in (corpus.train, corpus.valid))
    fitted = LogisticRegressionCV(Cs=[0.03, 0.3], cv=2, max_iter=40).fit(*train)
    # Pairs overlap, so there are only as many independent ones as the text holds.
    return [fitted.score(*valid), corpus.valid[0].num_tokens // length]


def rows(options: argparse.Namespace, out: Path) -> Iterator[list[object]]:
    run = out / "albert"
    tokens = pretrained(run, data("english"), "--recipe", "albert", "--time", options.time)["tokens"]
    models = {
        "ours": (f"`albert`, {tokens:,} tokens", ours),
        "stock": ("Stock ALBERT, on as many", stock),
        "published": ("The published ALBERT-base", published),
        **{
            f"words-{n}": (f"Counted words of whole sentences, {n} tokens", partial(counted, length=n))
            for n in (128, 512)
        },
    }
    for key, (name, measure) in models.items():
        if key.partition("-")[0] in options.only:
            share, pairs = once(out / f"sentence-order-{key}.json", partial(measure, run))
            yield [name, f"{share:.3f}", f"{math.sqrt(share * (1 - share) / pairs):.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["ours", "stock", "published", "words"]
    parser.add_argument("--only", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--time", default="10m")
    parser.add_argument("--out", type=Path, help="keep the results here; none is made twice")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table(["Model", "Accuracy", "Standard error"], rows(arguments, arguments.out or Path(scratch)))
