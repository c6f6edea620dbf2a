"""Commands that make a corpus or a pretraining run."""

import shlex
from collections.abc import Iterator
from typing import Annotated, Any

import maskwright
from maskwright import units
from maskwright.cli import options as o
from maskwright.cli.models import fill_lines
from maskwright.cli.output import Output, table
from maskwright.reporting import formatting


def demo(out: o.Out = "maskwright-demo") -> Output:
    """Pretrain for a minute on Python's own documentation.

    Downloads nothing, and ends by filling some masks.

    \b
    maskwright demo --out my-demo
    """
    result = maskwright.demo(out)
    return Output(
        result, [*trained_lines(result), "", *(line for filled in result.fills for line in fill_lines(filled))]
    )


@o.flags_of("prepare")
def prepare(
    text: Annotated[
        list[str], o.argument("TEXT...", "Files, folders, globs, a YAML manifest or hf://datasets/OWNER/NAME.")
    ],
    out: Annotated[str, o.option("CORPUS", "The corpus's folder.")],
    *,
    config: o.Config = None,
    set: o.Set = None,
    **settings: Any,
) -> Output:
    """Tokenize text once, for any number of runs, and audit it.

    \b
    maskwright prepare books/ 'wiki/*.jsonl.gz' --out corpus
    maskwright prepare reviews.csv --text-column body --tokenizer google-bert/bert-base-cased --out corpus
    """
    result = maskwright.prepare(text, out, config=config, set=set, **settings)
    return Output(result, table([*formatting.audit(result.audit), ("corpus", result.out)]))


@o.flags_of("pretrain")
def pretrain(
    out: o.Out,
    text: Annotated[
        list[str] | None, o.argument("TEXT...|CORPUS", "Files, folders, globs, a manifest or a corpus.")
    ] = None,
    *,
    config: o.Config = None,
    set: o.Set = None,
    dry_run: o.DryRun = False,
    **settings: Any,
) -> Output:
    """Pretrain an encoder, and leave it in RUN/model.

    Repeat the command to resume; give a larger budget to go on.

    \b
    maskwright pretrain corpus.txt --out run --time 10m
    maskwright pretrain corpus --out run --recipe albert --size base --tokens 10B --dry-run
    maskwright pretrain my-documents/ --from google-bert/bert-base-cased --out run --epochs 3
    """
    result = maskwright.pretrain(text or [], out, config=config, set=set, dry_run=dry_run, **settings)
    return Output(result, trained_lines(result))


def migrate(
    command: Annotated[list[str], o.argument("-- OLD COMMAND LINE", "As it was typed for the old tool.")],
) -> Output:
    """Translate a Transformers, fairseq, BERT, ALBERT or XLM command.

    \b
    maskwright migrate -- python run_pretraining.py --input_file=data.tfrecord --output_dir=out --do_train
    """
    result = maskwright.migrate(command)
    return Output(result, [*map(shlex.join, result.commands), *(f"# {note}" for note in result.notes)])


def trained_lines(result: maskwright.Trained) -> Iterator[str]:
    if result.state == "planned":
        warnings = [finding.code for finding in result.findings if finding.severity != "info"]
        yield f"Dry run: ready to train{', despite ' + ', '.join(warnings) if warnings else ''}. Nothing was trained."
        return
    yield result.verdict
    rows = []
    if result.starting_loss is not None and result.loss is not None:
        rows.append(("validation loss", f"{result.starting_loss:.3f} before, {result.loss:.3f} after"))
    for name, value in result.metrics.items():
        others = {
            "TF-IDF": result.references.get("tfidf"),
            "baseline": result.baselines,
            "from random weights": result.random_weights_metrics,
        }
        beside = ", ".join(f"{rival} {units.score(name, scores[name])}" for rival, scores in others.items() if scores)
        rows.append((name, f"{units.score(name, value)} ({beside})"))
    yield from table([*rows, ("model", str(result.model)), ("report", f"{result.out}/report.html")])
