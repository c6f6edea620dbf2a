"""Installs Maskwright outside the checkout, as users do, and uses it there. The arguments go to `pip install`."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SERVING_PACKAGES = ["numpy", "onnxruntime", "pydantic", "PyYAML", "tokenizers"]
SERVE = """
import importlib.util, json, sys, maskwright
assert not importlib.util.find_spec("torch")
print(json.dumps(maskwright.load("shipped").predict(sys.argv[1:])))
"""


def output_of(*command, cwd=None):
    """Run a command, which must end well."""
    print("$", *command, flush=True)
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(environment, *packages):
    output_of(environment / "bin/pip", "install", *packages, *sys.argv[1:])


def result_of(program, *arguments):
    """Run a program of an environment, in the folder above that. It must end cleanly, and print JSON."""
    done = output_of(program, *arguments, cwd=program.parents[2])
    assert not [word for word in ("Traceback", "Warning:", "nanobind") if word in done.stderr], done.stderr
    return json.loads(done.stdout)


def maskwright(environment, line):
    return result_of(environment / "bin/maskwright", *line.split(), "--json")


def finetune_and_predict(environment, name, texts):
    print(maskwright(environment, f"finetune demo --train demo/arguments.conll --steps 20 --out {name}")["verdict"])
    (environment.parent / "texts.txt").write_text("\n".join(texts))
    maskwright(environment, f"predict {name} texts.txt --out {name}/answers.csv")
    with (environment.parent / name / "answers.csv").open(encoding="utf-8-sig", newline="") as answers:
        assert len(list(csv.DictReader(answers))) == len(texts)


def check(folder):
    full, serving = folder / "full", folder / "serving"
    venv.create(full, with_pip=True)
    output_of(full / "bin/pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [wheel] = folder.glob("*.whl")
    assert not {*output_of("git", "ls-files", cwd=ROOT / "src").stdout.split()} - {*zipfile.ZipFile(wheel).namelist()}

    install(full, f"{wheel}[onnx]")
    demo = maskwright(full, "demo --out demo")
    print(demo["verdict"], demo["finetuned"]["verdict"], sep="\n")
    assert demo["loss"] < demo["baseline"]
    texts = [answer["text"] for answer in demo["answers"]]
    finetune_and_predict(full, "from-wheel", texts)
    maskwright(full, "export demo/arguments --out shipped --onnx")

    # This takes the last commit, and not the working tree.
    output_of(full / "bin/pip", "uninstall", "--yes", "maskwright")
    install(full, f"git+{ROOT.as_uri()}")
    finetune_and_predict(full, "from-git", texts)

    venv.create(serving, with_pip=True)
    install(serving, *SERVING_PACKAGES)
    install(serving, "--no-deps", wheel)
    served = result_of(serving / "bin/python", "-c", SERVE, *texts)
    assert [answer["tags"] for answer in served] == [answer["tags"] for answer in demo["answers"]]
    print(output_of("du", "-sh", full, serving).stdout)


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        check(Path(name))
