"""What other builds and systems need of us, shown with stand-ins for them."""

import gc
import json
import subprocess
import sys
import types

import torch

from maskwright import Settings, cli
from maskwright.runtime import device
from maskwright.runtime.process_group import ProcessGroup


def test_a_torch_without_distributed_runs_a_model(trained):
    script = (
        "import sys, torch, maskwright;"
        "torch.distributed.is_available = lambda: False;"
        "sys.modules['torch.distributed.tensor'] = None;"
        f"print(len(maskwright.fill({str(trained)!r}, 'The old [MASK].').masks))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr


def test_tritons_objects_are_collected_at_exit(monkeypatch):
    frozen = []
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append("triton" in sys.modules))
    monkeypatch.setitem(sys.modules, "triton", types.ModuleType("triton"))
    cli._skip_last_collection()
    monkeypatch.delitem(sys.modules, "triton")
    cli._skip_last_collection()
    assert frozen == [False]


def test_mps_is_held_to_its_recommended_memory(monkeypatch):
    fractions = []
    monkeypatch.setattr(torch._C, "_mps_setMemoryFraction", fractions.append, raising=False)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**30)
    device.open_device("mps", Settings(), ProcessGroup())
    assert fractions == [1.0]


def test_a_tracker_leaves_no_read_pending_on_standard_input(trained):
    """On Windows, that would block the import of NumPy, and any process that the client starts."""
    script = (
        "import json, os, pathlib, stat, sys;"
        "from maskwright.reporting import tracker_clients as clients;"
        "is_pipe = lambda: stat.S_ISFIFO(os.fstat(0).st_mode);"
        "clients.to_mlflow = lambda *_: print(json.dumps(['mlflow' in sys.modules, is_pipe()]));"
        f"clients.main('mlflow', pathlib.Path({str(trained)!r}), 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], input="", capture_output=True, text=True)
    assert json.loads(done.stdout) == [True, False], done.stderr
