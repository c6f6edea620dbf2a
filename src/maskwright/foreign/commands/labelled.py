"""Where the old fine-tuning scripts found their examples, and in which columns."""

import json
import posixpath
import shlex
from typing import NamedTuple

from maskwright.foreign.commands.translation import Translation

_COLUMN_OPTIONS = ("--text-column", "--pair-column", "--label-column")
LAYOUT_OPTIONS = (*_COLUMN_OPTIONS, "--header", "--skip-rows", "--quotes")


class Files(NamedTuple):
    """Each is empty if the old command has none."""

    train: str
    valid: str
    test: str
    # The options by which the test file differs from the others.
    test_layout: dict[str, str] | None = None


class _Processor(NamedTuple):
    """A task's tables. The columns are the text's, the pair's and the label's, as names or counted from 1."""

    columns: tuple[str, str, str]
    test_columns: tuple[str, ...] = ()
    # What follows `dev` and `test` in the files' names.
    suffix: str = ""
    task: str = "classify"
    has_header: bool = True


# The scripts go by position, and people put their own data in these layouts under any header. MNLI's label is last,
# which is another position in each file.
_PROCESSORS = {
    "cola": _Processor(("4", "", "2"), ("2",), has_header=False),
    "sst2": _Processor(("1", "", "2"), ("2",)),
    "mrpc": _Processor(("4", "5", "1")),
    "qqp": _Processor(("4", "5", "6"), ("2", "3")),
    "stsb": _Processor(("8", "9", "10"), task="regress"),
    "mnli": _Processor(("sentence1", "sentence2", "gold_label"), suffix="_matched"),
    "mnlimm": _Processor(("sentence1", "sentence2", "gold_label"), suffix="_mismatched"),
    **dict.fromkeys(("qnli", "rte", "wnli"), _Processor(("2", "3", "4"))),
    "xnli": _Processor(("1", "2", "3")),
}


def named_files(old: Translation) -> Files:
    """Return the data set that the command names, or else its files."""
    if name := old.value("dataset_name"):
        return _saved(old, name, old.value("dataset_config_name"))
    test = old.value("test_file") if old.is_on("do_predict") else ""
    return Files(old.value("train_file"), old.value("validation_file"), test)


def in_folder(old: Translation, *names: str) -> Files:
    """Return the files with these names in `--data_dir`. One that the old command did not read may not be there."""
    train, valid, test = (name and posixpath.join(old.value("data_dir"), name) for name in names)
    return Files(train, valid if _validates(old) else "", test)


def glue_folder(old: Translation) -> Files:
    """Return the tables of `--task_name` in `--data_dir`, and set the options that read them as its processor did."""
    name = old.value("task_name").lower().replace("-", "")
    if name not in _PROCESSORS:
        old.notes.append(
            "--task_name names no task of the original script, so the files' names are guessed. The columns are "
            "inferred and printed; --text-column, --pair-column and --label-column override that."
        )
        return in_folder(old, "train.tsv", "dev.tsv", "test.tsv")
    processor = _PROCESSORS[name]
    old.options |= {"--task": processor.task, "--quotes": "false", **_columns(processor.columns)}
    test_layout = _columns(processor.test_columns)
    if processor.columns[0].isdigit():
        old.options |= {"--header": "false", "--skip-rows": "1"} if processor.has_header else {"--header": "false"}
        test_layout["--skip-rows"] = "1"
    if name == "xnli":
        old.notes.append("xnli.dev.tsv has every language, and is left out. The old script kept its rows for zh.")
        return in_folder(old, "multinli/multinli.train.zh.tsv", "", "")
    files = in_folder(old, "train.tsv", f"dev{processor.suffix}.tsv", f"test{processor.suffix}.tsv")
    return files._replace(test_layout=test_layout)


def glue_on_hub(old: Translation, task: str) -> Files:
    if not (processor := _PROCESSORS.get(task.lower())):
        return _saved(old, "nyu-mll/glue", task)
    old.options["--task"] = processor.task
    return _saved(old, "nyu-mll/glue", task.lower(), processor.suffix)


def _saved(old: Translation, name: str, config: str, suffix: str = "") -> Files:
    """Return the splits of a data set's local copy, and say how to make it."""
    folder = "-".join(filter(None, [posixpath.basename(name.rstrip("/")), config, "data"]))
    arguments = ", ".join(json.dumps(word, ensure_ascii=False) for word in (name, config) if word)
    code = f"import datasets; datasets.load_dataset({arguments}).save_to_disk({json.dumps(folder, ensure_ascii=False)})"
    old.notes.append(f"Labelled examples are not read from the Hub. Save them first: python -c {shlex.quote(code)}")
    # Of the whole folder, each flag takes its own split.
    return Files(folder, folder if _validates(old) else "", f"{folder}/test{suffix}")


def _validates(old: Translation) -> bool:
    strategy = old.value("eval_strategy", "no")
    return old.is_on("do_eval") or strategy != "no" or "no_trainer" in old.program


def _columns(columns: tuple[str, ...]) -> dict[str, str]:
    return {option: column for option, column in zip(_COLUMN_OPTIONS, columns, strict=False) if column}
