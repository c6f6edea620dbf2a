"""Commands that use a model."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import maskwright
from maskwright import units
from maskwright.cli import options as o
from maskwright.cli.output import Output, columns, table
from maskwright.reporting import formatting
from maskwright.storage import files

_MOST_CLASSES = 15
_MOST_MISTAKES = 5
_LONGEST_TEXT = 100
# Findings that belong to the result. The others were shown as they arose.
_ON_THE_SCORE = ("below-baseline", "permuted-labels")


@o.flags_of("evaluate")
def evaluate(
    model: o.Model,
    text: Annotated[list[str], o.argument("TEXT...|FILE|FOLDER", "Text, a labelled file, or a BEIR folder.")],
    label_map: Annotated[str | None, o.option("0=NAME,1=NAME", "The model's label for each of the file's.")] = None,
    **settings: Any,
) -> Output:
    """Score a model: on text, on labelled data, or in search.

    \b
    maskwright evaluate run test.txt
    maskwright evaluate sentiment test.tsv
    """
    result = maskwright.evaluate(model, text, label_map=label_map, **settings)
    if isinstance(result, maskwright.Scored):
        return Output(result, _scored_lines(result))
    rows = [
        ("loss", f"{result.loss:.3f} nats (perplexity {result.perplexity:.1f})"),
        ("baseline", f"{result.baseline:.3f} from word frequencies alone"),
        ("accuracy", f"{result.accuracy:.1%} of {result.targets:,} masked tokens"),
    ]
    return Output(result, table(rows))


def _scored_lines(result: maskwright.Scored) -> Iterator[str]:
    searches = result.task == "retrieval"
    heading = f"{result.examples:,} {'queries' if searches else 'examples'}"
    rivals = {"BM25" if searches else "trivial answer": result.baselines, **result.references}
    rows = [[heading, "model", "95% interval", *rivals]]
    for name, value in result.metrics.items():
        interval = " to ".join(units.score(name, end) for end in result.intervals[name])
        interval = "too few examples" if math.isnan(result.intervals[name][0]) else interval
        rows.append(
            [name, units.score(name, value), interval, *(units.score(name, of[name]) for of in rivals.values())]
        )
    yield from columns(rows)
    if result.calibration_error is not None:
        yield f"Expected calibration error: {result.calibration_error:.3f}"
    if result.classes:
        rows = [["class, worst first", "precision", "recall", "f1", "support"]]
        for name, scores in list(result.classes.items())[:_MOST_CLASSES]:
            rows.append([_short(name), *(f"{scores[key]:.3f}" for key in rows[0][1:4]), f"{scores['support']:,}"])
        yield from ("", *columns(rows))
        if len(result.classes) > _MOST_CLASSES:
            yield f"--json has all {len(result.classes):,} classes."
    if result.confusions:
        yield from ("", "Its commonest confusions:")
    for each in result.confusions[:_MOST_MISTAKES]:
        yield f"  {each['count']:,} × {_short(each['predicted'])}, in place of {_short(each['expected'])}"
    if result.mistakes:
        yield from ("", "Where it trails BM25 most, in nDCG@10:" if searches else "Its worst mistakes:")
    link = "against" if searches else "in place of"
    for mistake in result.mistakes[:_MOST_MISTAKES]:
        place = f"line {mistake['line']}: " if mistake.get("line") else ""
        yield f"  {place}{_short(mistake['text'])}"
        yield f"    {_short(mistake['predicted'])}, {link} {_short(mistake['expected'])}"
    yield from (formatting.finding(finding) for finding in result.findings if finding.code in _ON_THE_SCORE)


def _short(value: object) -> str:
    text = " ".join((", ".join(value) if isinstance(value, list) else str(value)).split()) or "nothing"
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


@o.flags_of("fill")
def fill(
    model: o.Model,
    text: Annotated[str, o.argument("TEXT", "Text with one or more [MASK].")],
    top: Annotated[int, o.option("N", "Guesses for each mask (5).")] = 5,
    **settings: Any,
) -> Output:
    """Show a model's guesses for each [MASK].

    \b
    maskwright fill run "The capital of France is [MASK]."
    """
    result = maskwright.fill(model, text, top=top, **settings)
    return Output(result, fill_lines(result))


def fill_lines(filled: maskwright.Filled) -> Iterator[str]:
    yield filled.text
    for guesses in filled.masks:
        yield "  " + "   ".join(
            f"{guess.token.strip() or repr(guess.token)} {guess.probability:.0%}" for guess in guesses
        )


@o.flags_of("predict")
def predict(
    model: o.Model,
    file: Annotated[str, o.argument("FILE", "Examples laid out as in fine-tuning, or one text a line.")],
    top: Annotated[int | None, o.option("K", "Also give the K likeliest labels, with their scores.")] = None,
    keep: Annotated[list[str] | None, o.option("COLUMN", "Copy this column into each answer. Repeatable.")] = None,
    out: Annotated[str | None, o.option("FILE", "Write the answers to a .csv or .jsonl file.")] = None,
    phrases: Annotated[bool, typer.Option("--phrases", help="For trees: also each phrase's sentiment.")] = False,
    prompt: Annotated[str | None, o.option("query|document", "For an embedding model: what the texts are.")] = None,
    **settings: Any,
) -> Output:
    """Print a fine-tuned model's answers, or vectors, as JSON Lines.

    \b
    maskwright predict sentiment test.tsv > answers.jsonl
    maskwright predict sentiment test.tsv --keep sentence --top 2 --out answers.csv
    """
    # These are slow to import.
    from maskwright.api.predict import stream_answers
    from maskwright.inference.answer_files import as_json
    from maskwright.tasks.base import Options

    if out:
        result = maskwright.predict(
            model, file, top=top, keep=keep, out=out, phrases=phrases, prompt=prompt, **settings
        )
        return Output(result, [f"Wrote {units.plural(result.written, 'answer')} to {result.out}"])
    lines = map(as_json, stream_answers(model, file, Options(top, prompt, phrases), keep, settings))
    return Output(None, lines, _as_one_object(lines))


def _as_one_object(answers: Iterator[str]) -> Iterator[str]:
    """Yield the JSON of `Predictions`. The answers wait in a file, so that a failure can still be the only output."""
    with files.temporary_folder() as folder, (folder / "answers").open("w+") as spool:
        for number, answer in enumerate(answers):
            spool.write(f", {answer}" if number else answer)
        spool.seek(0)
        yield '{"predictions": ['
        yield from iter(lambda: spool.read(1 << 16), "")
        yield "]}\n"
