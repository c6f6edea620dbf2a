"""Embedding models: STS-B beside sentence-transformers, and search on Cranfield beside BM25."""

import argparse
import csv
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import MASKWRIGHT, MODELS, data, events, measure, table

BERT_TINY = MODELS["BERT-tiny"]


def similarity(model: str, out: Path, epochs: list[int]) -> Iterator[list[object]]:
    """Both get the same batch size, learning rate, warm-up, length and loss, in fp32. Each whole command is timed."""
    files = ["--train", data("glue/STS-B/train.tsv"), "--valid", data("glue/STS-B/dev.tsv")]
    files += ["--seq-len", 128, "--set", "keep_best=false"]
    for count in epochs:
        run = out / f"sts-{count}"
        ours = measure(
            *MASKWRIGHT, "finetune", model, *files, "--task", "embed", "--epochs", count, "--out", run, "--json"
        )
        result = json.loads(ours.stdout)
        steps = events(run, "step")
        seconds = f"{steps[-1]['time'] - steps[0]['time']:.0f} / {ours.seconds:.0f}"
        yield ["Maskwright", count, f"{result['metrics']['spearman']:.3f}", seconds]
        theirs = measure(sys.executable, __file__, "--model", model, "--peer", count, result["plan"]["lr"])
        score, training_seconds = json.loads(theirs.stdout.splitlines()[-1])
        yield ["sentence-transformers", count, f"{score:.3f}", f"{training_seconds:.0f} / {theirs.seconds:.0f}"]


def train_peer(name: str, epochs: float, lr: float, out: Path) -> tuple[float, float]:
    """Return sentence-transformers' Spearman correlation, and its seconds of training."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import evaluation, losses

    def columns(split: str) -> dict[str, list]:
        with data(f"glue/STS-B/{split}.tsv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        texts = {column: [row[column] for row in rows] for column in ("sentence1", "sentence2")}
        return texts | {"score": [float(row["score"]) / 5 for row in rows]}

    model = st.SentenceTransformer(name)
    model.max_seq_length = 128
    arguments = st.SentenceTransformerTrainingArguments(
        str(out), num_train_epochs=epochs, per_device_train_batch_size=32, learning_rate=lr, warmup_steps=0.1,
        save_strategy="no", logging_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    train = Dataset.from_dict(columns("train"))
    trained = st.SentenceTransformerTrainer(model, arguments, train, loss=losses.CoSENTLoss(model)).train()
    scores = evaluation.EmbeddingSimilarityEvaluator(*columns("dev").values())(model)
    model.save(str(out), create_model_card=False)
    return scores["spearman_cosine"], trained.metrics["train_runtime"]


def search(model: str, out: Path, time: str) -> Iterator[list[object]]:
    """Train on the abstracts alone: no query and no judgement is seen."""
    folder = data("retrieval/cranfield")
    run = out / "search"
    measure(
        *MASKWRIGHT,
        "pretrain",
        folder / "corpus.jsonl",
        "--recipe",
        "embed",
        "--from",
        model,
        "--time",
        time,
        "--out",
        run,
    )
    for name, scored in (("The starting model", model), (f"After {time}", run)):
        result = json.loads(measure(*MASKWRIGHT, "evaluate", scored, folder, "--json").stdout)
        yield [name, *(f"{value:.3f}" for value in result["metrics"].values())]
    yield ["BM25", *(f"{value:.3f}" for value in result["baselines"].values())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=BERT_TINY)
    parser.add_argument("--epochs", type=int, nargs="*", default=[2, 4], help="on STS-B; none to skip it")
    parser.add_argument("--time", default="5m", help="on Cranfield; 0 to skip it")
    parser.add_argument("--peer", type=float, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.peer:
            print(json.dumps(train_peer(options.model, *options.peer, Path(name))))
            sys.exit()
        if options.epochs:
            header = ["STS-B", "Epochs", "Spearman", "Seconds: training / command"]
            table(header, similarity(options.model, Path(name), options.epochs))
        if options.time != "0":
            header = ["Cranfield", "nDCG@10", "Recall@10", "Recall@100", "MRR@10"]
            table(header, search(options.model, Path(name), options.time))
