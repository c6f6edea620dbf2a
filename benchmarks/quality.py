"""How good the models are: `finetuning` on users' kinds of task, `pretraining`, or with neither word both.

Each suite takes `--help`, and `--short`.
"""

import importlib
import sys

SUITES = ("finetuning", "pretraining")

if __name__ == "__main__":
    words = sys.argv[1:]
    for suite in [words.pop(0)] if words and words[0] in SUITES else SUITES:
        importlib.import_module(f"quality_{suite}").main(words)
