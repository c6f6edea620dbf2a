"""`demo`: a minute of pretraining on the English that comes with Python."""

import ast
import contextlib
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from maskwright import files
from maskwright.api import use_model
from maskwright.config.request import gather
from maskwright.files import StrPath
from maskwright.planning.plan import RunRequest
from maskwright.results import Demo
from maskwright.run import launch, output_folder
from maskwright.run.session import session
from maskwright.telemetry.log import Log

_TIME = "45s"
_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_SENTENCES = [
    "Return the [MASK] of items in the list.",
    "If the file does not [MASK], an exception is raised.",
    "This method is [MASK] when the connection is closed.",
]


def demo(out: StrPath = "maskwright-demo") -> Demo:
    """Pretrain a tiny model on Python's help topics and docstrings, then fill some masks. Downloads nothing."""
    run = Path(out).expanduser()
    text = run / "python-docs.txt"
    with session() as log, output_folder.created(run):
        if not text.exists():
            log.stage("collecting Python's own documentation")
            files.write_atomically(text, "\n\n".join(dict.fromkeys(filter(None, map(_prose, _documents(log))))))
    request = gather({"text": [text], "size": "tiny", "time": _TIME, "processes": 1})
    trained = launch.train(RunRequest("pretrain", request, run, needs_gpu=False))
    with session() as log:
        return Demo(**vars(trained), fills=use_model.fill_all(str(run), _SENTENCES, 3, None, log))


def _documents(log: Log) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        from pydoc_data.topics import topics

        yield from topics.values()
    library = Path(sysconfig.get_paths()["stdlib"])
    packages = [path for path in library.iterdir() if path.is_dir() and path.name not in _NOT_PROSE]
    for path in sorted([*library.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))]):
        log.beat()
        if _NOT_PROSE.isdisjoint(path.relative_to(library).parts):
            with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                yield from _docstrings(ast.parse(path.read_bytes()))


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield ast.get_docstring(node) or ""
        for child in node.body:
            yield from _docstrings(child)


def _prose(document: str) -> str:
    """One paragraph a line, without code samples and tables."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", document))
    return "\n".join(
        text
        for text in paragraphs
        if text.isprintable() and len(re.findall("[A-Za-z ]", text)) > max(20, 0.85 * len(text))
    )
