"""Options that several commands share. Values are checked by the settings, so that the API refuses the same ones."""

from typing import Annotated, Any

import typer


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


Text = Annotated[list[str], argument("TEXT...", "Files, folders, globs, a YAML manifest or hf://datasets/OWNER/NAME.")]
Model = Annotated[str, argument("MODEL", "A run, a Transformers folder or a Hub name.")]
Run = Annotated[str, argument("RUN", "A run's folder.")]
Out = Annotated[str, option("RUN", "The run's folder.")]

Tokenizer = Annotated[
    str | None, option("KIND|NAME|PATH", "wordpiece, bpe or unigram to train; or a file, folder or Hub model.")
]
VocabSize = Annotated[
    str | None, option("N", "Vocabulary size of a trained tokenizer; by default from the amount of text.")
]
Lowercase = Annotated[
    bool | None, typer.Option("--lowercase/--no-lowercase", help="Lower-case the text.", show_default=False)
]
TextColumn = Annotated[str | None, option("NAME", "The column or field that holds the text.")]
PairColumn = Annotated[str | None, option("NAME", "The column with each pair's second text.")]
LabelColumn = Annotated[str | None, option("NAME", "The column to predict; or one for each label, with commas.")]
Documents = Annotated[str | None, option("blank-line|line|file", "What ends a document in plain text.")]
Sentences = Annotated[str | None, option("line|split", "Whether each line is a sentence, or is split.")]
Encoding = Annotated[str | None, option("NAME", "For files that are neither UTF-8 nor marked, such as cp1252.")]
FileFormat = Annotated[str | None, option("NAME", "text, jsonl, csv, parquet, html, ...; by default detected.")]
Delimiter = Annotated[str | None, option("CHAR", "What separates a table's cells: a character, tab or space.")]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="A table's first row names its columns.", show_default=False)
]
SkipRows = Annotated[int | None, option("N", "Lines above a table, such as a title.")]
Quotes = Annotated[
    bool | None, typer.Option("--quotes/--no-quotes", help="Quote marks enclose a table's cells.", show_default=False)
]
Language = Annotated[str | None, option("CODE", "The text's language, such as de.")]
Dedup = Annotated[
    bool | None, typer.Option("--dedup", help="Leave out exact and near duplicate documents.", show_default=False)
]
AddWords = Annotated[str | None, option("FILE|N", "Add these words to the tokenizer, or the N that save most tokens.")]
MaxUnknown = Annotated[float | None, option("SHARE", "Refuse a tokenizer with more unknown tokens (0.2).")]
Workers = Annotated[int | None, option("N", "Tokenizing processes; by default one per core.")]
Valid = Annotated[str | None, option("TEXT", "Validation text; by default a share of the documents.")]

Steps = Annotated[str | None, option("N", "Budget in steps.")]
Tokens = Annotated[str | None, option("N", "Budget in tokens, such as 500M.")]
Epochs = Annotated[float | None, option("N", "Budget in epochs.")]
Time = Annotated[str | None, option("90s|20m|24h", "Budget in wall-clock time.")]
SeqLen = Annotated[int | None, option("N", "Tokens in a sequence.")]
BatchSize = Annotated[int | None, option("N", "Sequences per step, over all devices.")]
Lr = Annotated[float | None, option("X", "Peak learning rate.")]
Warmup = Annotated[int | None, option("STEPS", "Steps of warm-up.")]
Seed = Annotated[int | None, option("N", "Seeds weights, order, masks and dropout (0).")]
Device = Annotated[str | None, option("auto|cpu|cuda|xpu|mps|xla", "Where to run.")]
Processes = Annotated[int | None, option("N", "Processes on this machine; by default one per accelerator.")]
SaveEvery = Annotated[str | None, option("10m|STEPS", "Time or steps between checkpoints (5m).")]
StallTimeout = Annotated[str | None, option("10m", "Fail after this long without progress, or without a rank.")]
Tracker = Annotated[list[str] | None, option("wandb|mlflow", "Also log to this tracker. Repeatable.")]
Config = Annotated[str | None, option("FILE", "Settings in YAML; or a bert_config.json or ALBERT config.")]
Set = Annotated[list[str] | None, option("KEY=VALUE", "Any setting, such as model.dropout=0.1. Repeatable.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check everything and print the plan, but do not train.")]
