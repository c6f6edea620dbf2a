"""The predictor beside bare onnxruntime, for one text, and beside the stock pipeline, for a batch. All in fp32."""

import argparse
import csv
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import transformers
from common import MASKWRIGHT, MODELS, data, measure, table
from tokenizers import Tokenizer

import maskwright

_SINGLES = 300
_BATCH = 1000
_ROUNDS = 5


def shipped(model: str, folder: Path) -> Path:
    train = data("classify/banking77/train.csv")
    measure(*MASKWRIGHT, "finetune", model, "--train", train, "--out", folder / "run", "--steps", 20)
    measure(*MASKWRIGHT, "export", folder / "run", "--out", folder / "shipped", "--onnx")
    return folder / "shipped"


def seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return each call's median time. They take turns, so that a busy moment falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + _ROUNDS):
        for name, call in calls.items():
            time.sleep(0.2)  # until the last one's threads have stopped spinning
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def one_text(folder: Path, texts: list[str]) -> list[str]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Faster than its defaults, and what the predictor uses.
    session = onnxruntime.InferenceSession(folder / "model.onnx", disabled_optimizers=["SkipLayerNormFusion"])
    predictor = maskwright.load(folder)

    def inputs(text: str) -> dict[str, np.ndarray]:
        encoded = tokenizer.encode(text)
        arrays = {
            "input_ids": encoded.ids,
            "attention_mask": encoded.attention_mask,
            "token_type_ids": encoded.type_ids,
        }
        return {name: np.array([values]) for name, values in arrays.items()}

    ready = list(map(inputs, texts))
    taken = seconds(
        {
            "graph": lambda: [session.run(None, each) for each in ready],
            "bare": lambda: [session.run(None, inputs(text))[0].argmax() for text in texts],
            "ours": lambda: [predictor.predict([text]) for text in texts],
            "function": lambda: [maskwright.predict(folder, [text]) for text in texts],
        }
    )
    ratios = (f"{taken['ours'] / taken[peer]:.2f}" for peer in ("graph", "bare"))
    return [*(f"{1000 * each / len(texts):.2f}" for each in taken.values()), *ratios]


def batch(folder: Path, texts: list[str]) -> list[str]:
    """The pipeline gets the texts sorted by length, and the best of three batch sizes."""
    pipeline = transformers.pipeline("text-classification", str(folder))
    by_length = sorted(texts, key=lambda text: len(pipeline.tokenizer(text)["input_ids"]))
    ours = {backend: maskwright.load(folder, backend=backend) for backend in ("torch", "onnx")}
    expected = [answer["label"] for answer in pipeline(texts, batch_size=32)]
    agreement = min(
        np.mean([answer["label"] == label for answer, label in zip(each.predict(texts), expected, strict=True)])
        for each in ours.values()
    )
    calls = {str(size): lambda size=size: pipeline(by_length, batch_size=size) for size in (16, 32, 128)}
    taken = seconds(calls | {name: lambda each=each: each.predict(texts) for name, each in ours.items()})
    stock = min(taken[size] for size in calls)
    rates = (f"{len(texts) / each:,.0f}" for each in (stock, taken["torch"], taken["onnx"]))
    return [*rates, *(f"{stock / taken[name]:.2f}" for name in ours), f"{agreement:.1%}"]


def rows(folders: dict[str, Path], measured: Callable[..., list[str]], texts: list[str]) -> Iterator[list[str]]:
    return ([name, *measured(folder, texts)] for name, folder in folders.items())


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    transformers.logging.disable_progress_bar()
    with data("classify/banking77/test.csv").open(encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::3]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: shipped(model, Path(scratch, name)) for name, model in MODELS.items()}
        times = ["onnxruntime's `run`", "with the tokenizer", "`Predictor`", "`maskwright.predict`"]
        table(["ms a text", *times, "over `run`", "over both"], rows(folders, one_text, texts[:_SINGLES]))
        rates = ["stock pipeline", "`Predictor`, torch", "`Predictor`, ONNX"]
        table(
            ["texts a second", *rates, "torch's gain", "ONNX's gain", "same label"],
            rows(folders, batch, texts[:_BATCH]),
        )
