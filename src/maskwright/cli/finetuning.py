"""Commands that fine-tune."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

import maskwright
from maskwright import units
from maskwright.cli import options as o
from maskwright.cli.output import Output, columns
from maskwright.cli.training import trained_lines

_Train = Annotated[str, o.option("FILE", "Labelled examples: a table, CoNLL, SQuAD or trees.")]
_Valid = Annotated[str | None, o.option("FILE", "Examples to score on, in the same layout; by default 10% of --train.")]
_CompareRandom = Annotated[bool, typer.Option("--compare-random", help="Also train from random weights.")]


@o.flags_of("finetune")
def finetune(
    model: o.Model,
    train: _Train,
    out: o.Out,
    valid: _Valid = None,
    compare_random: _CompareRandom = False,
    *,
    config: o.Config = None,
    set: o.Set = None,
    dry_run: o.DryRun = False,
    **settings: Any,
) -> Output:
    """Fine-tune a model on labelled examples, and score it.

    \b
    maskwright finetune run --train train.tsv --valid dev.tsv --out sentiment --compare-random
    maskwright finetune google-bert/bert-base-cased --train train.conll --valid dev.conll --out names
    """
    result = maskwright.finetune(
        model, train, valid, out, compare_random=compare_random, config=config, set=set, dry_run=dry_run, **settings
    )
    return Output(result, trained_lines(result))


@o.flags_of("finetune")
def compare(
    models: Annotated[list[str], o.argument("MODEL...", "Runs, Transformers folders or Hub names.")],
    train: _Train,
    out: Annotated[str, o.option("DIR", "The folder for all the runs.")],
    seeds: Annotated[int, o.option("N", "Seeds for each model (3).")] = 3,
    metric: Annotated[str | None, o.option("NAME", "What counts as best; by default the task's first score.")] = None,
    valid: _Valid = None,
    compare_random: _CompareRandom = False,
    *,
    config: o.Config = None,
    set: o.Set = None,
    **settings: Any,
) -> Output:
    """Fine-tune several models alike, and say which is best.

    Each gets the best of three learning rates, unless you give --lr. Repeat the command to resume.

    \b
    maskwright compare run google-bert/bert-base-cased --train train.tsv --out which --seeds 2 --lr 1e-4
    """
    result = maskwright.compare(
        models,
        train,
        valid,
        out=out,
        seeds=seeds,
        metric=metric,
        compare_random=compare_random,
        config=config,
        set=set,
        **settings,
    )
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
