"""Runs the demo and an export in the environment of `make test-install`. Each must end well, and cleanly."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def result_of(*arguments):
    command = [Path(sys.executable).with_name("maskwright"), *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stderr)
    assert done.returncode == 0, done.stdout
    assert not [word for word in ("Traceback", "Warning:", "nanobind") if word in done.stderr]
    return json.loads(done.stdout)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        demo = result_of("demo", "--out", f"{folder}/run")
        assert demo["loss"] < demo["baseline"], demo["verdict"]
        assert result_of("export", f"{folder}/run", "--out", f"{folder}/model")["step"] == demo["step"]
    print(demo["verdict"])
