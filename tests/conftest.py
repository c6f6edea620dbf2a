import os

# Two tests run at once, and small tensors gain nothing from threads.
os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# The command line sets this before it loads torch; here torch is loaded first.
os.environ |= {"TORCH_CPP_LOG_LEVEL": "ERROR"}
# Asking whether there is a GPU must not start CUDA in the process that commands are forked from.
os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

import helpers
import pytest

import maskwright
from maskwright.cli import _collect_garbage_less_often

_collect_garbage_less_often()

# Left to `make test-all`: they start many processes, wait for time-outs, or train many runs.
SLOW_FILES = {
    "buckets", "compare", "demo", "device", "distill", "embed", "examples", "extending", "families", "faults",
    "finetune_defaults", "graphs", "hosts", "hub", "launchers", "onnx", "privacy", "published_exports", "ranks",
    "resume", "sharding", "simulated_device", "trackers",
}  # fmt: skip


# Rendering its charts is a quarter of a tiny run. These files look at reports, or give them unusual runs to draw.
RENDERING_FILES = {"compare", "demo", "faults", "other_logs", "pretrain", "privacy", "scoring", "status", "verdict"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in SLOW_FILES:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def charts_only_where_they_matter(request, monkeypatch):
    if request.path.stem.removeprefix("test_") not in RENDERING_FILES:
        monkeypatch.setattr(helpers.charts, "_as_svg", helpers.blank_chart)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(helpers.as_text(helpers.documents(400)))
    return path


@pytest.fixture(scope="session")
def corpus(text):
    maskwright.prepare(text, text.with_name("corpus"), tokenizer="wordpiece")
    return text.with_name("corpus")


@pytest.fixture(scope="session")
def trained(corpus):
    """A finished, healthy run. Tests must not change it."""
    run = corpus.with_name("run")
    maskwright.pretrain(corpus, run, steps=150, set=helpers.MICRO, **helpers.SHAPE)
    return run


@pytest.fixture(scope="session")
def table(text):
    """Sentences, each labelled by whether it has one word."""
    lines = [line for lines in helpers.documents(40) for line in lines]
    path = text.with_name("table.tsv")
    path.write_text("sentence\tlabel\n" + "".join(f"{line}\t{'old' in line}\n" for line in lines))
    return path


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(corpus, run):
    """Pretrains a very small model in this process."""

    def call(text=corpus, out=run, set=None, **options):
        return maskwright.pretrain(text, out, set=helpers.MICRO | (set or {}), **helpers.SHAPE | options)

    return call


@pytest.fixture
def start(corpus, run):
    """The same through the command line, in another process."""
    return lambda *flags, text=corpus, **how: helpers.Command(
        "pretrain", text, "--out", run, *helpers.FLAGS, *flags, **how
    )


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    while helpers.STARTED:
        helpers.STARTED.pop().kill()


@pytest.fixture
def job(start):
    """Several ranks of `start`. `before` maps ranks to their faults."""
    return lambda size, *flags, before=None: [
        start(*flags, env=helpers.horovod(rank, size), before=(before or {}).get(rank)) for rank in range(size)
    ]
