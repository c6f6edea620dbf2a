"""`predict`: a fine-tuned model's answers for a file, or for data in memory."""

import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import are_paths, keywords_of, one_path
from maskwright.config.request import gather
from maskwright.data.readers.columns import named_column
from maskwright.errors import InputError
from maskwright.inference import answer_files
from maskwright.inference.predictor import Predictor, load
from maskwright.results import Predictions
from maskwright.run import prediction
from maskwright.storage import files
from maskwright.storage.files import StrPath
from maskwright.tasks.base import Options
from maskwright.tasks.dataset import chunks


@keywords_of("predict")
def predict(
    model: StrPath,
    file: StrPath | InMemory,
    *,
    top: int | None = None,
    keep: str | Sequence[str] | None = None,
    out: StrPath | None = None,
    phrases: bool = False,
    prompt: str | None = None,
    **settings: Any,
) -> Predictions:
    """Return one answer for each example, in order; or write them to `out`, a .csv or .jsonl file.

    A list is one of texts, of pairs of texts, or of dicts. `top` adds so many likeliest labels, `keep` these columns of
    the input, and `phrases` each phrase of a tree. `prompt` tells an embedding model `query` or `document`.
    After a list of texts or pairs, the model stays loaded for the next such call.
    """
    if isinstance(file, str) and not are_paths([file]):
        file = [file]
    options = Options(top, prompt, phrases)
    if isinstance(file, list | tuple | Iterator):
        file = list(file)
        is_plain = settings.keys() <= {"device", "language"} and all(map(_is_text_or_pair, file))
        if not file or (is_plain and not os.path.isfile(str(file[0]))):  # noqa: PTH113
            return _delivered(_answers_to_texts(os.fspath(model), file, options, keep, settings), out)
        file = list(map(_as_record, file))
    with files.temporary_folder() as scratch, as_files(None, file, scratch) as (_, path):
        file = one_path(path)
        if out and os.path.realpath(Path(out).expanduser()) == os.path.realpath(Path(file).expanduser()):
            raise InputError("output-exists", f"{out} is the file that is to be read.", "Give another --out.")
        return _delivered(stream_answers(model, file, options, keep, settings), out)


def _delivered(answers: Iterator[dict[str, Any]], out: StrPath | None) -> Predictions:
    if not out:
        return Predictions(list(answers))
    return Predictions([], os.fspath(out), answer_files.write(Path(out).expanduser(), answers))


def _answers_to_texts(
    model: str, texts: list[Any], options: Options, keep: str | Sequence[str] | None, settings: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    if not texts:
        return
    names = [named_column(name, list(_as_record(texts[0])), Path("The list"), "--keep") for name in _listed(keep)]
    predictor = _loaded(model, _stamp(model), **settings)
    for chunk in chunks(texts):
        for text, answer in zip(chunk, predictor.predict(chunk, **options._asdict()), strict=True):
            yield {name: _as_record(text).get(name) for name in names} | answer


def stream_answers(
    model: StrPath, file: StrPath, options: Options, keep: str | Sequence[str] | None, settings: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield the answers as they are computed."""
    return prediction.answers(os.fspath(model), Path(file).expanduser(), gather(settings), options, _listed(keep))


def _listed(keep: str | Sequence[str] | None) -> Sequence[str]:
    return [keep] if isinstance(keep, str) else keep or []


def _is_text_or_pair(row: Any) -> bool:
    is_pair = type(row) in (list, tuple) and len(row) == 2
    return all(isinstance(text, str) for text in (row if is_pair else [row]))


def _as_record(row: Any) -> Any:
    """Name a text or a pair, so that even single words need no guessing."""
    if type(row) in (list, tuple) and len(row) == 2:
        return {"text1": row[0], "text2": row[1]}
    return row if isinstance(row, Collection) and not isinstance(row, str) else {"text": row}


@lru_cache(1)
def _loaded(model: str, stamp: Hashable, **settings: Any) -> Predictor:
    return load(model, **settings)


def _stamp(model: str) -> Hashable:
    """Return a value that changes when a model's files do. A bucket's cannot be watched, so its value always does."""
    folder = os.path.expanduser(model)  # noqa: PTH111 - pathlib would take longer than a small model
    places = filter(os.path.isdir, (folder, f"{folder}/model", f"{folder}/checkpoints", f"{folder}/1_Pooling"))
    found = (entry.stat(follow_symlinks=entry.is_file()) for place in places for entry in os.scandir(place))
    return object() if "://" in model else tuple((each.st_ino, each.st_mtime_ns, each.st_size) for each in found)
