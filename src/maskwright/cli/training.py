"""Commands that make a corpus, or train."""

import shlex
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import maskwright
from maskwright import units
from maskwright.cli import options as o
from maskwright.cli.models import fill_lines
from maskwright.cli.output import Output, columns, table, tradeoff_lines
from maskwright.reporting import formatting

_Train = Annotated[str, o.option("FILE", "Labelled examples: a table, CoNLL, SQuAD or trees.")]
_Valid = Annotated[str | None, o.option("FILE", "Examples to score on, in the same layout; by default 10% of --train.")]
_CompareRandom = Annotated[bool, typer.Option("--compare-random", help="Also train from random weights.")]


def demo(out: o.Out = "maskwright-demo") -> Output:
    """Pretrain a tiny model and fine-tune it, in about 70 seconds.

    It learns from Python's own documentation to find the names of arguments. Downloads nothing.

    \b
    maskwright demo --out my-demo
    """
    result = maskwright.demo(out)
    return Output(result, _demo_lines(result))


@o.flags_of("prepare")
def prepare(
    text: Annotated[
        list[str], o.argument("TEXT...", "Files, folders, globs, a YAML manifest or hf://datasets/OWNER/NAME.")
    ],
    out: Annotated[str, o.option("CORPUS", "The corpus's folder.")],
    **settings: Any,
) -> Output:
    """Tokenize text once, for any number of runs, and audit it.

    \b
    maskwright prepare books/ 'wiki/*.jsonl.gz' --out corpus
    maskwright prepare reviews.csv --text-column body --tokenizer google-bert/bert-base-cased --out corpus
    """
    result = maskwright.prepare(text, out, **settings)
    return Output(result, table([*formatting.audit(result.audit), ("corpus", result.out)]))


@o.flags_of("pretrain")
def pretrain(
    out: o.Out,
    text: Annotated[
        list[str] | None, o.argument("TEXT...|CORPUS", "Files, folders, globs, a manifest or a corpus.")
    ] = None,
    *,
    dry_run: o.DryRun = False,
    plan_for: o.PlanFor = None,
    **settings: Any,
) -> Output:
    """Pretrain an encoder, and leave it in RUN/model.

    Repeat the command to resume; give a larger budget to go on.

    \b
    maskwright pretrain corpus.txt --out run --time 10m
    maskwright pretrain corpus --out run --recipe albert --size base --tokens 10B --dry-run --plan-for 8xh100
    maskwright pretrain my-documents/ --from google-bert/bert-base-cased --out run --epochs 3
    """
    result = maskwright.pretrain(text or [], out, dry_run=dry_run, plan_for=plan_for, **settings)
    return Output(result, _trained_lines(result))


@o.flags_of("finetune")
def finetune(
    model: o.Model,
    train: _Train,
    out: o.Out,
    valid: _Valid = None,
    compare_random: _CompareRandom = False,
    *,
    dry_run: o.DryRun = False,
    plan_for: o.PlanFor = None,
    **settings: Any,
) -> Output:
    """Fine-tune a model on labelled examples, and score it.

    \b
    maskwright finetune run --train train.tsv --valid dev.tsv --out sentiment --compare-random
    maskwright finetune google-bert/bert-base-cased --train train.conll --valid dev.conll --out names
    """
    result = maskwright.finetune(
        model, train, valid, out, compare_random=compare_random, dry_run=dry_run, plan_for=plan_for, **settings
    )
    return Output(result, _trained_lines(result))


@o.flags_of("finetune")
def compare(
    models: Annotated[list[str], o.argument("MODEL...", "Runs, Transformers folders or Hub names.")],
    train: _Train,
    out: Annotated[str, o.option("DIR", "The folder for all the runs.")],
    seeds: Annotated[int, o.option("N", "Seeds for each model (3).")] = 3,
    metric: Annotated[str | None, o.option("NAME", "What counts as best; by default the task's first score.")] = None,
    valid: _Valid = None,
    compare_random: _CompareRandom = False,
    **settings: Any,
) -> Output:
    """Fine-tune several models alike, and say which is best.

    Each gets the best of three learning rates, unless you give --lr. Repeat the command to resume.

    \b
    maskwright compare run google-bert/bert-base-cased --train train.tsv --out which --seeds 2 --lr 1e-4
    """
    result = maskwright.compare(
        models, train, valid, out=out, seeds=seeds, metric=metric, compare_random=compare_random, **settings
    )
    return Output(result, _comparison_lines(result))


@o.flags_of("distill")
def distill(
    teacher: Annotated[str, o.argument("TEACHER", "A fine-tuned or embedding model: a run, a folder or a Hub name.")],
    train: Annotated[str, o.option("FILE", "Texts like those that it will get, with or without labels.")],
    out: o.Out,
    valid: _Valid = None,
    *,
    dry_run: o.DryRun = False,
    **settings: Any,
) -> Output:
    """Make a smaller, faster model that answers as a tuned one does.

    It is left in RUN/model, and with its int8 graph in RUN/int8. Repeat the command to resume.

    \b
    maskwright distill classifier --train train.tsv --out student
    maskwright distill classifier --train train.tsv --unlabelled messages.txt --speedup 3 --out student
    """
    result = maskwright.distill(teacher, train, valid, out, dry_run=dry_run, **settings)
    return Output(result, _trained_lines(result))


def _demo_lines(result: maskwright.Demo) -> Iterator[str]:
    yield from ("1. Pretrained on Python's documentation, it fills masks.", *_trained_lines(result), "")
    yield from (line for filled in result.fills for line in fill_lines(filled))
    yield from ("", "2. Fine-tuned, it finds the words of a docstring that name the function's arguments.")
    yield from (*_trained_lines(result.finetuned), "")
    for answer in result.answers:
        yield answer["text"]
        yield "  " + ("   ".join(entity["text"] for entity in answer["entities"]) or "(none)")
    run, tagger = shlex.quote(result.out), shlex.quote(result.finetuned.out)
    yield from ("", "3. Next, label a whole file, ship the model, or train on a table of your own texts and labels:")
    yield f"  maskwright predict {tagger} {run}/arguments.conll --out {run}/answers.csv"
    yield f"  maskwright export {tagger} --out {run}/shipped --onnx"
    yield "  maskwright finetune sentence-transformers/all-MiniLM-L6-v2 --train YOURS.csv --out classifier"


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


def _trained_lines(result: maskwright.Trained) -> Iterator[str]:
    if "basis" in result.plan:
        yield from (*table(formatting.forecast(result.plan)), "", result.verdict)
        yield from ("There, run:", f"  {result.plan['command']}") if "command" in result.plan else ()
        return
    if result.state == "planned":
        warnings = [finding.code for finding in result.findings if finding.severity != "info"]
        yield f"Dry run: ready to train{', despite ' + ', '.join(warnings) if warnings else ''}. Nothing was trained."
        return
    yield result.verdict
    rows = []
    if result.starting_loss is not None and result.loss is not None:
        rows.append(("validation loss", f"{result.starting_loss:.3f} before, {result.loss:.3f} after"))
    if result.tradeoff:
        yield from (*tradeoff_lines(result.tradeoff, result.references), "")
    for name, value in () if result.tradeoff else result.metrics.items():
        others = {
            "TF-IDF": result.references.get("tfidf"),
            "baseline": result.baselines,
            "from random weights": result.random_weights_metrics,
        }
        beside = ", ".join(f"{rival} {units.score(name, scores[name])}" for rival, scores in others.items() if scores)
        rows.append((name, f"{units.score(name, value)} ({beside})"))
    int8 = [("int8", result.int8)] if result.int8 else []
    yield from table([*rows, ("model", str(result.model)), *int8, ("report", f"{result.out}/report.html")])
