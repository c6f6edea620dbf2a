"""Commands that fine-tune."""

from collections.abc import Iterator
from typing import Annotated

import typer

import maskwright
from maskwright import units
from maskwright.cli import options as o
from maskwright.cli.output import Output, columns
from maskwright.cli.training import trained_lines

_Train = Annotated[str, o.option("FILE", "Labelled examples: a table, CoNLL, SQuAD or trees.")]
_Valid = Annotated[str | None, o.option("FILE", "Examples to score on, in the same layout; by default 10% of --train.")]
_Task = Annotated[
    str | None, o.option("NAME", "classify, multilabel, regress, tag, answer, phrases or embed; by default inferred.")
]
_ValidLanguage = Annotated[str | None, o.option("CODE", "XLM: the validation file's language.")]
_CompareRandom = Annotated[bool, typer.Option("--compare-random", help="Also train from random weights.")]


def finetune(
    model: o.Model,
    train: _Train,
    out: o.Out,
    valid: _Valid = None,
    task: _Task = None,
    text_column: o.TextColumn = None,
    pair_column: o.PairColumn = None,
    label_column: o.LabelColumn = None,
    language: o.Language = None,
    valid_language: _ValidLanguage = None,
    encoding: o.Encoding = None,
    file_format: o.FileFormat = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    skip_rows: o.SkipRows = None,
    quotes: o.Quotes = None,
    compare_random: _CompareRandom = False,
    steps: o.Steps = None,
    tokens: o.Tokens = None,
    epochs: o.Epochs = None,
    time: o.Time = None,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    lr: o.Lr = None,
    warmup: o.Warmup = None,
    seed: o.Seed = None,
    device: o.Device = None,
    processes: o.Processes = None,
    save_every: o.SaveEvery = None,
    stall_timeout: o.StallTimeout = None,
    tracker: o.Tracker = None,
    config: o.Config = None,
    set: o.Set = None,
    dry_run: o.DryRun = False,
) -> Output:
    """Fine-tune a model on labelled examples, and score it.

    \b
    maskwright finetune run --train train.tsv --valid dev.tsv --out sentiment --compare-random
    maskwright finetune google-bert/bert-base-cased --train train.conll --valid dev.conll --out names
    """
    result = maskwright.finetune(**locals())
    return Output(result, trained_lines(result))


def compare(
    models: Annotated[list[str], o.argument("MODEL...", "Runs, Transformers folders or Hub names.")],
    train: _Train,
    out: Annotated[str, o.option("DIR", "The folder for all the runs.")],
    seeds: Annotated[int, o.option("N", "Seeds for each model (3).")] = 3,
    metric: Annotated[str | None, o.option("NAME", "What counts as best; by default the task's first score.")] = None,
    valid: _Valid = None,
    task: _Task = None,
    text_column: o.TextColumn = None,
    pair_column: o.PairColumn = None,
    label_column: o.LabelColumn = None,
    language: o.Language = None,
    valid_language: _ValidLanguage = None,
    encoding: o.Encoding = None,
    file_format: o.FileFormat = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    skip_rows: o.SkipRows = None,
    quotes: o.Quotes = None,
    compare_random: _CompareRandom = False,
    steps: o.Steps = None,
    tokens: o.Tokens = None,
    epochs: o.Epochs = None,
    time: o.Time = None,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = None,
    lr: o.Lr = None,
    warmup: o.Warmup = None,
    seed: o.Seed = None,
    device: o.Device = None,
    processes: o.Processes = None,
    save_every: o.SaveEvery = None,
    stall_timeout: o.StallTimeout = None,
    tracker: o.Tracker = None,
    config: o.Config = None,
    set: o.Set = None,
) -> Output:
    """Fine-tune several models alike, and say which is best.

    Each gets the best of three learning rates, unless you give --lr. Repeat the command to resume.

    \b
    maskwright compare run google-bert/bert-base-cased --train train.tsv --out which --seeds 2 --lr 1e-4
    """
    result = maskwright.compare(**locals())
    return Output(result, _comparison_lines(result))


def _comparison_lines(result: maskwright.Comparison) -> Iterator[str]:
    rows = [["model", *result.baselines, "learning rate", "tokens/s"]]
    for each in result.models:
        scores = [
            " ± ".join(units.score(name, of[key]) for key in ("mean", "std")) for name, of in each.metrics.items()
        ]
        rows.append([each.model, *scores, f"{each.lr:g}", units.count(each.tokens_per_second)])
    if tfidf := result.references.get("tfidf"):
        rows.append(["TF-IDF", *(units.score(name, value) for name, value in tfidf.items()), "", ""])
    rows.append(["the trivial answer", *(units.score(name, value) for name, value in result.baselines.items()), "", ""])
    yield from columns(rows)
    yield from ("", result.verdict, f"Curves are in {result.report}")
