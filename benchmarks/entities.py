"""Entities in raw text: whole abstracts beside the Transformers Trainer, and a published tagger beside its pipeline."""

import argparse
import itertools
import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from common import MASKWRIGHT, MODELS, data, measure, once, spread, table
from labelled import sentences

import maskwright
from maskwright.tasks import tag_order

_TAGS = ["O", "B-Disease", "I-Disease"]
_PUBLISHED = "dslim/bert-base-NER"
_SENTENCES = 500
Record = dict[str, Any]


def abstracts(name: str) -> list[Record]:
    """With the four labels merged."""
    records = map(json.loads, data(f"ner/ncbi-disease/{name}.jsonl").read_text().splitlines())
    return [each | {"entities": [span | {"label": "Disease"} for span in each["entities"]]} for each in records]


def f1(records: list[Record], found: list[set[tuple[int, int]]]) -> float:
    expected = [{(span["start"], span["end"]) for span in each["entities"]} for each in records]
    right = sum(len(ours & theirs) for ours, theirs in zip(found, expected, strict=True))
    return 2 * right / (sum(map(len, found)) + sum(map(len, expected)))


def ours(model: str, train: Path, test: list[Record], run: Path, *flags: object) -> tuple[float, float]:
    """Return the score, and the seconds of the whole command."""
    seconds = measure(*MASKWRIGHT, "finetune", model, "--train", train, "--out", run, *flags).seconds
    answers = maskwright.load(run).predict([each["text"] for each in test])
    return f1(test, [{(span["start"], span["end"]) for span in each["entities"]} for each in answers]), seconds


class OnTheClock(transformers.TrainerCallback):
    """Warms up and decays the rate over so many seconds, and then stops."""

    def __init__(self, rate: float, seconds: float) -> None:
        self.rate, self.seconds, self.began = rate, seconds, time.monotonic()

    def on_step_begin(self, _args: Any, _state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        share = min(1, (time.monotonic() - self.began) / self.seconds)
        control.should_training_stop = share == 1
        for group in optimizer.param_groups:
            group["lr"] = self.rate * min(share / 0.1, (1 - share) / 0.9)


def trainer(
    model: str, train: list[Record], test: list[Record], seconds: float, length: int, batch: int, rate: float, seed: int
) -> tuple[float, float]:
    """Return the scores of each word's likeliest tag, as a pipeline takes it, and of the likeliest whole entities."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    room = length - 2

    def windows(record: Record) -> Iterator[tuple[dict[str, list[int]], list[tuple[int, int, int]]]]:
        """Yield rows that overlap by a quarter, each with its words' first tokens, starts and ends."""
        encoding = tokenizer(record["text"], add_special_tokens=False, verbose=False)
        word_ids = encoding.word_ids()
        firsts = [at for at, word in enumerate(word_ids) if not at or word != word_ids[at - 1]]
        words = [(at, *encoding.word_to_chars(word_ids[at])) for at in firsts]
        labels = [-100] * len(word_ids)
        for at, start, end in words:
            spans = [span for span in record["entities"] if span["start"] < end and start < span["end"]]
            labels[at] = 0 if not spans else 1 if start <= spans[0]["start"] else 2
        for begin in range(0, max(1, len(labels) - room // 4), room - room // 4):
            ids = [tokenizer.cls_token_id, *encoding["input_ids"][begin : begin + room], tokenizer.sep_token_id]
            row = {"input_ids": ids, "labels": [-100, *labels[begin : begin + room], -100]}
            yield row, [(at - begin + 1, start, end) for at, start, end in words if begin <= at < begin + room]

    transformers.set_seed(seed)
    # Without dropout on attention, a CPU can use the fused kernel.
    built = transformers.AutoModelForTokenClassification.from_pretrained(
        model, num_labels=len(_TAGS), attention_probs_dropout_prob=0.0
    )
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch, per_device_train_batch_size=batch, max_steps=10**6, lr_scheduler_type="constant", seed=seed,
            weight_decay=0.01, train_sampling_strategy="group_by_length", save_strategy="no", logging_strategy="no",
            report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
        )  # fmt: skip
        rows = [row for record in train for row, _ in windows(record)]
        peer = transformers.Trainer(built, arguments, transformers.DataCollatorForTokenClassification(tokenizer), rows)
        peer.remove_callback(transformers.PrinterCallback)
        peer.add_callback(OnTheClock(rate, seconds))
        peer.train()

    built.eval()
    greedy, whole = [], []
    for record in test:
        by_word: dict[tuple[int, int], tuple[int, np.ndarray]] = {}
        for row, words in windows(record):
            with torch.no_grad():
                scores = built(torch.tensor([row["input_ids"]])).logits[0].log_softmax(-1).numpy()
            for at, start, end in words:
                if (context := min(at, len(scores) - at)) > by_word.get((start, end), [0])[0]:
                    by_word[start, end] = context, scores[at]
        scores = np.stack([each for _, each in by_word.values()])
        greedy.append(_spans(list(by_word), scores.argmax(1)))
        whole.append(_spans(list(by_word), tag_order.best_path(scores, tag_order.transitions(_TAGS))))
    return f1(test, greedy), f1(test, whole)


def _spans(words: list[tuple[int, int]], tags: np.ndarray) -> set[tuple[int, int]]:
    found = re.finditer("[12]2*", "".join(map(str, tags)))
    return {(words[each.start()][0], words[each.end() - 1][1]) for each in found}


def beside_the_trainer(out: Path, options: argparse.Namespace) -> None:
    train, test = abstracts("train"), abstracts("dev")
    if options.choosing:
        train, test = train[:-100], train[-100:]
    (path := out / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in train))
    flags = [flag for setting in options.set for flag in ("--set", setting)]

    def rows(name: str) -> Iterator[list[object]]:
        stem = "-".join([name, *options.set, *["choosing"] * options.choosing])
        scores, times = zip(*(
            once(out / f"{stem}-{seed}.json", lambda seed=seed: ours(
                MODELS[name], path, test, out / f"{stem}-{seed}", "--seed", seed, *flags
            ))
            for seed in range(options.seeds)
        ), strict=True)  # fmt: skip
        seconds = max(times)
        yield [name, "Maskwright", f"{seconds:.0f}", spread(list(scores)), ""]

        def peer(*setting: Any) -> list[float]:
            stored = out / f"{stem}-trainer-{'-'.join(map(str, setting))}.json"
            return once(stored, lambda: trainer(MODELS[name], train, test, seconds, *setting))

        grid = list(itertools.product(options.lengths, options.tokens, options.rates))
        tried = {(length, tokens // length, rate): None for length, tokens, rate in grid}
        for setting in tried:
            greedy, whole = tried[setting] = peer(*setting, 0)
            yield [name, "Trainer: {} tokens × {}, rate {}".format(*setting), "", f"{whole:.3f}", f"{greedy:.3f}"]
        if tried:
            best = max(tried, key=lambda setting: max(tried[setting]))
            greedy, whole = zip(*(peer(*best, seed) for seed in range(options.seeds)), strict=True)
            yield [name, "Trainer at its best", f"{seconds:.0f}", spread(list(whole)), spread(list(greedy))]

    header = ["Model", "Trainer", "Seconds", "Exact-span F1", "With each word's tag alone"]
    table(header, (row for name in options.models for row in rows(name)))


def beside_the_pipeline() -> None:
    stock = transformers.pipeline("token-classification", _PUBLISHED, aggregation_strategy="first")
    tagger = maskwright.load(_PUBLISHED)
    news = data("classify/ag-news/test.csv").read_text().splitlines()[1:]
    papers = [each["text"] for each in abstracts("dev")]
    sources = {
        "News": [re.split(r"(?<=[a-z]{3}\.) ", line.rpartition(",")[0].strip('"'))[0] for line in news],
        "Tweets": [" ".join(line.split()[0] for line in lines) for lines in sentences(data("ner/wnut17/dev.conll"))],
        "Abstracts": [sentence for text in papers for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)],
    }

    def rows() -> Iterator[list[object]]:
        for name, texts in sources.items():
            texts = texts[:_SENTENCES]
            theirs = [[(each["entity_group"], each["start"], each["end"]) for each in stock(text)] for text in texts]
            answers = tagger.predict(texts)
            own = [[(each["label"], each["start"], each["end"]) for each in answer["entities"]] for answer in answers]
            same = sum(first == second for first, second in zip(own, theirs, strict=True))
            yield [name, len(texts), sum(map(len, theirs)), f"{same} ({same / len(texts):.1%})"]

    table(["Text", "Sentences", "The pipeline's entities", "Sentences with the same entities and offsets"], rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["trainer", "pipeline"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["BERT-tiny"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lengths", nargs="*", type=int, default=[128, 512], help="of the Trainer's rows")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024], help="in the Trainer's batches")
    parser.add_argument("--rates", nargs="+", type=float, default=[3e-4, 6e-4, 1e-3], help="the Trainer's")
    parser.add_argument("--choosing", action="store_true", help="score on the end of the training file")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Maskwright's, to try other defaults")
    parser.add_argument("--out", type=Path, help="keep the runs here; finished ones are not repeated")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.only != "trainer":
        beside_the_pipeline()
    if options.only != "pipeline":
        with tempfile.TemporaryDirectory() as scratch:
            (folder := options.out or Path(scratch)).mkdir(exist_ok=True)
            beside_the_trainer(folder, options)
