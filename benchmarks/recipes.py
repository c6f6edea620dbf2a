"""Each recipe on the race's text, and whether each extra objective learns on real held-out data."""

import argparse
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from common import MASKWRIGHT, MODELS, data, events, measure, table
from scoring import baseline, score

from maskwright.config.schema import Settings
from maskwright.data.corpus import store
from maskwright.hf.load import open_model
from maskwright.objectives.lm_validation import Validation
from maskwright.run.session import open_session
from maskwright.telemetry.log import Log

TINY_BERT = MODELS["BERT-tiny"]
Rows = Iterator[list[object]]


def pretrain(run: Path, *arguments: object) -> int:
    """Returns the peak memory. A run that is already finished is not repeated."""
    return measure(*MASKWRIGHT, "pretrain", *arguments, "--out", run).peak_bytes


def race(out: Path) -> Rows:
    train, valid, vocab = (data(f"../race/{name}.txt") for name in ("train", "valid", "vocab"))
    for recipe in ("bert", "roberta", "albert", "xlm"):
        run = out / recipe
        pretrain(run, train, "--tokenizer", vocab, "--recipe", recipe, "--size", "tiny", "--time", "3m")
        name = f"`{recipe}`, {events(run, 'step')[-1]['tokens']:,} tokens"
        model = run / "model"
        yield [name, "validation loss", f"{score(model, valid):.2f}", f"{baseline(model, train, valid):.2f}"]


def pairs(out: Path) -> Rows:
    pretrain(out / "nsp", data("english"), "--recipe", "bert", "--time", "10m")
    yield pair_accuracy(out / "nsp", out / "nsp" / "corpus", "nsp")


@torch.no_grad()
def pair_accuracy(run: Path, corpus: Path, name: str) -> list[object]:
    settings = Settings.model_validate(events(run, "start")[-1]["settings"])
    model = open_model(str(run), Log()).with_heads("words", "pair")
    with open_session() as session:
        context = session.inference_context(settings)
        scores = Validation(store.open_corpus(corpus), settings, context, 32).evaluate(model, 0, 1e6).objectives[name]
    return [
        name,
        f"accuracy on {scores['targets']:,} pairs",
        f"{scores['accuracy']:.3f}",
        f"0.500 ± {0.5 / math.sqrt(scores['targets']):.3f}",
    ]


@torch.no_grad()
def translation(out: Path) -> Rows:
    run, manifest = out / "tlm", out / "parallel.yaml"
    manifest.write_text(
        json.dumps([{"path": str(data("parallel/train.en")), "aligned": str(data("parallel/train.de"))}])
    )
    pretrain(run, manifest, "--recipe", "xlm", "--size", "tiny", "--time", "90s", "--set", "objective.names=tlm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    model = transformers.XLMWithLMHeadModel.from_pretrained(run / "model").eval()
    english, german = (
        tokenizer(data(f"parallel/val.{side}").read_text().splitlines()[:400])["input_ids"] for side in ("en", "de")
    )
    losses = []
    for sources in (english, english[1:] + english[:1]):
        each = []
        for source, target in zip(sources, german, strict=True):
            ids, hidden = torch.tensor([source + target]), slice(len(source) + 1, -1, 4)
            shown = ids.clone()
            shown[0, hidden] = tokenizer.mask_token_id
            languages = [model.config.lang2id["en"]] * len(source) + [model.config.lang2id["de"]] * len(target)
            positions = [*range(len(source)), *range(len(target))]
            logits = model(shown, langs=torch.tensor([languages]), position_ids=torch.tensor([positions])).logits
            each.append(torch.nn.functional.cross_entropy(logits[0, hidden], ids[0, hidden], reduction="none"))
        losses.append(float(torch.cat(each).mean()))
    yield ["tlm", "German loss beside its translation; a wrong one", f"{losses[0]:.2f}", f"{losses[1]:.2f}"]


def phrases(out: Path) -> Rows:
    run, trees = out / "phrases", [data("sst/train.txt"), "--valid", data("sst/dev.txt"), "--recipe", "sentibert"]
    pretrain(run, *trees, "--from", TINY_BERT, "--epochs", 1)
    last = events(run, "eval")[-1]
    yield [
        "phrases",
        "accuracy; majority class",
        *(f"{last[key]['phrase_accuracy']:.3f}" for key in ("metrics", "trivial_metrics")),
    ]
    peak = pretrain(
        out / "base",
        data("sst/train.txt"),
        "--recipe",
        "sentibert",
        "--from",
        "google-bert/bert-base-uncased",
        "--steps",
        2,
    )
    yield ["`sentibert` on BERT-base, 32 trees a step", "peak memory, GB", f"{peak / 1e9:.1f}", ""]


PARTS: dict[str, Callable[[Path], Rows]] = {
    "race": race,
    "pairs": pairs,
    "translation": translation,
    "phrases": phrases,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, help="keep the runs here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        folder.mkdir(exist_ok=True)
        table(["Run", "Measure", "Result", "Against"], (row for part in options.only for row in PARTS[part](folder)))
