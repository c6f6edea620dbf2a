"""`demo`: from the English that comes with Python to a pretrained model, and from that to a tagger."""

import ast
import contextlib
import re
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from maskwright.api.fill import fill_each
from maskwright.config.request import gather
from maskwright.inference.predictor import load
from maskwright.planning.request import RunRequest
from maskwright.results import Demo
from maskwright.run.launch import launch
from maskwright.run.session import Session, open_session
from maskwright.storage import files, output_folder
from maskwright.storage.files import StrPath

_TIME = "45s"
_LIBRARY = Path(sysconfig.get_paths()["stdlib"])
# With longer examples, fine-tuning takes minutes.
_MOST_WORDS = 20
_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_SENTENCES = [
    "Return the [MASK] of items in the list.",
    "If the file does not [MASK], an exception is raised.",
    "This method is [MASK] when the connection is closed.",
]
_DOCSTRINGS = [
    "Copy the file src to the folder dst.",
    "If strict is true, an unknown key raises an error.",
    "Wait at most timeout seconds for the server to answer.",
    "Return the width of the window.",
]
# A docstring or a help topic, and the names of its function's arguments.
_Document = tuple[str, set[str]]


def demo(out: StrPath = "maskwright-demo") -> Demo:
    """Pretrain a tiny model on Python's documentation, and fine-tune it to find arguments there. Downloads nothing."""
    run = Path(out).expanduser()
    text, labelled, tagger = run / "python-docs.txt", run / "arguments.conll", run / "arguments"
    with open_session() as session, output_folder.created(run):
        if not (text.exists() and labelled.exists()):
            session.log.stage("collecting Python's own documentation")
            documents = [(_prose(document), names) for document, names in _documents(session)]
            if not text.exists():
                files.write_atomically(text, "\n\n".join(dict.fromkeys(prose for prose, _ in documents if prose)))
            if not labelled.exists():
                files.write_atomically(labelled, "\n".join(_tagged(documents)))
    given = gather({"text": [text], "size": "tiny", "time": _TIME, "processes": 1})
    trained = launch(RunRequest("pretrain", given, run, needs_gpu=False))
    fills = fill_each(run, _SENTENCES, top=3)
    given = gather({"from": run, "text": [labelled], "processes": 1})
    finetuned = launch(RunRequest("finetune", given, tagger, needs_gpu=False))
    answers = [{"text": text} | each for text, each in zip(_DOCSTRINGS, load(tagger).predict(_DOCSTRINGS), strict=True)]
    return Demo(**vars(trained), fills=fills, finetuned=finetuned, answers=answers)


def _documents(session: Session) -> Iterator[_Document]:
    """Yield Python's help topics, and the docstrings of its standard library."""
    with contextlib.suppress(ImportError):
        from pydoc_data.topics import topics

        yield from ((topic, set()) for topic in topics.values())
    packages = [path for path in _LIBRARY.iterdir() if path.is_dir() and path.name not in _NOT_PROSE]
    for path in sorted([*_LIBRARY.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))]):
        session.stop.check(session.log.activity.name)
        if _NOT_PROSE.isdisjoint(path.relative_to(_LIBRARY).parts):
            with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                yield from _docstrings(ast.parse(path.read_bytes()))


def _docstrings(node: ast.AST) -> Iterator[_Document]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        signature = () if isinstance(node, ast.Module | ast.ClassDef) else ast.walk(node.args)
        yield ast.get_docstring(node) or "", {part.arg for part in signature if isinstance(part, ast.arg)}
        for child in node.body:
            yield from _docstrings(child)


def _tagged(documents: Iterable[_Document]) -> Iterable[str]:
    """Return, in CoNLL's layout, each short paragraph in which a word is the name of an argument."""
    examples = {}
    for prose, arguments in documents:
        names = arguments - {"self", "a"}  # the second is nearly always the article
        for paragraph in prose.splitlines():
            words = re.findall(r"\w+|\S", paragraph)
            tags = ["B-argument" if word in names else "O" for word in words]
            if "B-argument" in tags and len(paragraph.split()) <= _MOST_WORDS:
                examples[paragraph] = "".join(f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True))
    return examples.values()


def _prose(document: str) -> str:
    """Return the document with one paragraph a line, and without code samples and tables."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", document))
    return "\n".join(
        text
        for text in paragraphs
        if text.isprintable() and len(re.findall("[A-Za-z ]", text)) > max(20, 0.85 * len(text))
    )
