"""How memory and time grow at ten times the input: `predict`, `finetune` and `status`."""

import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from common import MASKWRIGHT, data, events, made_up_corpus, measure, table

ROWS = 20_000
DOCUMENTS = 40
DOCUMENT_LINES = 500
STEPS = 150_000
LOG_LINES = 10_000
TIMED_STATUS = (
    "import sys, time, maskwright; status = maskwright.status; began = time.process_time(); status(sys.argv[1]); "
    "print(time.process_time() - began)"
)


def labelled(path: Path, rows: int) -> Path:
    header, *lines = data("glue/SST-2/train.tsv").read_text(encoding="utf-8").splitlines(keepends=True)
    path.write_text("".join([header, *islice(cycle(lines), rows)]), encoding="utf-8")
    return path


def long_texts(path: Path, count: int) -> Path:
    lines = cycle(data("glue/SST-2/train.tsv").read_text(encoding="utf-8").split("\t")[1:])
    texts = ("".join(islice(lines, DOCUMENT_LINES)).replace("\n", " ") for _ in range(count))
    path.write_text("\n".join(texts), encoding="utf-8")
    return path


def long_run(folder: Path, source: Path, steps: int) -> Path:
    """Write the event log of a run of so many steps, with a validation every 100."""
    start, plan, step, validation = (events(source, kind)[0] for kind in ("start", "plan", "step", "eval"))
    folder.mkdir()
    with (folder / "events.jsonl").open("w") as file:
        print(json.dumps(start), json.dumps(plan), sep="\n", file=file)
        for number in range(1, steps + 1):
            print(json.dumps(step | {"step": number}), file=file)
            if number % 100 == 0:
                print(json.dumps(validation | {"step": number}), file=file)
    return folder


def other_log(path: Path, lines: int) -> Path:
    path.write_text("".join(f"step={step} loss={3 + 1 / step:.4f} lr=1e-4\n" for step in range(1, lines + 1)))
    return path


def rows(out: Path) -> Iterator[list[object]]:
    model = out / "model"
    measure(*MASKWRIGHT, "pretrain", made_up_corpus(out, 1000, 100_000), "--steps", 1, "--out", model)
    tagger = out / "tagger"
    measure(*MASKWRIGHT, "finetune", model, "--train", data("ner/wnut17/dev.conll"), "--steps", 1, "--out", tagger)

    def megabytes(*command: object) -> float:
        return measure(*MASKWRIGHT, *command).peak_bytes / 1e6

    def status_seconds(log: Path) -> float:
        return float(measure(sys.executable, "-c", TIMED_STATUS, log).stdout)

    def costs(scale: int) -> dict[str, float]:
        file = labelled(out / f"{scale}.tsv", scale * ROWS)
        documents = long_texts(out / f"{scale}.txt", scale * DOCUMENTS)
        tuned = out / f"tuned-{scale}"
        options = ["--train", file, "--valid", data("glue/SST-2/dev.tsv"), "--steps", 2, "--out", tuned]
        return {
            f"`finetune`, {ROWS:,} rows: MB": megabytes("finetune", model, *options),
            f"`predict`, {ROWS:,} rows: MB": megabytes("predict", tuned, file),
            f"`predict`, {DOCUMENTS} texts of {DOCUMENT_LINES:,} sentences: MB": megabytes("predict", tuned, documents),
            "The same with a tagger: MB": megabytes("predict", tagger, documents, "--out", out / f"{scale}.jsonl"),
            f"`status`, {STEPS:,} steps: seconds": status_seconds(long_run(out / str(scale), model, scale * STEPS)),
            f"`status`, another trainer's {LOG_LINES:,} lines: seconds": status_seconds(
                other_log(out / f"{scale}.log", scale * LOG_LINES)
            ),
        }

    small, large = costs(1), costs(10)
    for name in small:
        yield [name, f"{small[name]:.4g}", f"{large[name]:.4g}", f"{large[name] / small[name]:.2f}×"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table(["Work", "Small", "Ten times", "Ratio"], rows(Path(scratch)))
