"""`demo`: a minute of pretraining on the English that comes with Python."""

import ast
import contextlib
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from maskwright.api.fill import fill_each
from maskwright.config.request import gather
from maskwright.planning.request import RunRequest
from maskwright.results import Demo
from maskwright.run.launch import launch
from maskwright.run.session import Session, open_session
from maskwright.storage import files, output_folder
from maskwright.storage.files import StrPath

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
    with open_session() as session, output_folder.created(run):
        if not text.exists():
            session.log.stage("collecting Python's own documentation")
            passages = filter(None, map(_prose, _documents(session)))
            files.write_atomically(text, "\n\n".join(dict.fromkeys(passages)))
    given = gather({"text": [text], "size": "tiny", "time": _TIME, "processes": 1})
    trained = launch(RunRequest("pretrain", given, run, needs_gpu=False))
    return Demo(**vars(trained), fills=fill_each(run, _SENTENCES, top=3))


def _documents(session: Session) -> Iterator[str]:
    """Yield Python's help topics, and the docstrings of its standard library."""
    with contextlib.suppress(ImportError):
        from pydoc_data.topics import topics

        yield from topics.values()
    library = Path(sysconfig.get_paths()["stdlib"])
    packages = [path for path in library.iterdir() if path.is_dir() and path.name not in _NOT_PROSE]
    for path in sorted([*library.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))]):
        session.stop.check(session.log.activity.name)
        if _NOT_PROSE.isdisjoint(path.relative_to(library).parts):
            with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                yield from _docstrings(ast.parse(path.read_bytes()))


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield ast.get_docstring(node) or ""
        for child in node.body:
            yield from _docstrings(child)


def _prose(document: str) -> str:
    """Return the document with one paragraph a line, and without code samples and tables."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", document))
    return "\n".join(
        text
        for text in paragraphs
        if text.isprintable() and len(re.findall("[A-Za-z ]", text)) > max(20, 0.85 * len(text))
    )
