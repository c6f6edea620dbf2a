"""Commands that use a model."""

import json
import tempfile
from collections.abc import Iterator
from typing import Annotated

import typer

import maskwright
from maskwright.cli import options as o
from maskwright.cli.output import Output, table
from maskwright.telemetry.events import without_nan


def evaluate(
    model: o.Model,
    text: o.Text,
    seq_len: o.SeqLen = None,
    text_column: o.TextColumn = None,
    encoding: o.Encoding = None,
    file_format: o.FileFormat = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    skip_rows: o.SkipRows = None,
    quotes: o.Quotes = None,
    language: o.Language = None,
    device: o.Device = None,
) -> Output:
    """Measure a model's masked-LM loss on text.

    \b
    maskwright evaluate run test.txt
    """
    result = maskwright.evaluate(**locals())
    rows = [
        ("loss", f"{result.loss:.3f} nats (perplexity {result.perplexity:.1f})"),
        ("baseline", f"{result.baseline:.3f} from word frequencies alone"),
        ("accuracy", f"{result.accuracy:.1%} of {result.targets:,} masked tokens"),
    ]
    return Output(result, table(rows))


def fill(
    model: o.Model,
    text: Annotated[str, o.argument("TEXT", "Text with one or more [MASK].")],
    top: Annotated[int, o.option("N", "Guesses for each mask (5).")] = 5,
    language: o.Language = None,
) -> Output:
    """Show a model's guesses for each [MASK].

    \b
    maskwright fill run "The capital of France is [MASK]."
    """
    result = maskwright.fill(**locals())
    return Output(result, fill_lines(result))


def fill_lines(filled: maskwright.Filled) -> Iterator[str]:
    yield filled.text
    for guesses in filled.masks:
        yield "  " + "   ".join(
            f"{guess.token.strip() or repr(guess.token)} {guess.probability:.0%}" for guess in guesses
        )


def predict(
    model: o.Model,
    file: Annotated[str, o.argument("FILE", "Examples laid out as in fine-tuning, or one text a line.")],
    text_column: o.TextColumn = None,
    pair_column: Annotated[str | None, o.option("NAME", "The column with each pair's second text.")] = None,
    phrases: Annotated[bool, typer.Option("--phrases", help="For trees: also each phrase's sentiment.")] = False,
    language: o.Language = None,
    encoding: o.Encoding = None,
    file_format: o.FileFormat = None,
    delimiter: o.Delimiter = None,
    header: o.Header = None,
    skip_rows: o.SkipRows = None,
    quotes: o.Quotes = None,
    device: o.Device = None,
) -> Output:
    """Print a fine-tuned model's answers as JSON Lines.

    \b
    maskwright predict sentiment test.tsv > answers.jsonl
    """
    options = dict(locals())
    from maskwright.api.predict import stream_answers  # slow to import

    lines = (json.dumps(without_nan(answer)) for answer in stream_answers(**options))
    return Output(None, lines, _as_one_object(lines))


def _as_one_object(answers: Iterator[str]) -> Iterator[str]:
    """Yield the JSON of `Predictions`. The answers wait in a file, so that a failure can still be the only output."""
    with tempfile.TemporaryFile("w+") as spool:
        for number, answer in enumerate(answers):
            spool.write(f", {answer}" if number else answer)
        spool.seek(0)
        yield '{"predictions": ['
        yield from iter(lambda: spool.read(1 << 16), "")
        yield "]}\n"
