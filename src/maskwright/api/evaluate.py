"""`evaluate`: a masked LM's loss on text, a fine-tuned model's scores on labelled data, or retrieval."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maskwright.api.in_memory import InMemory, as_files, chosen_splits
from maskwright.api.inputs import Paths, keywords_of, path_list
from maskwright.config.request import gather, make_settings
from maskwright.errors import InputError
from maskwright.results import Evaluation, Scored
from maskwright.run.session import open_session
from maskwright.storage import files
from maskwright.storage.buckets import inputs
from maskwright.storage.files import StrPath
from maskwright.telemetry.events import Finding


@keywords_of("evaluate")
def evaluate(
    model: StrPath,
    text: Paths | InMemory,
    *,
    label_map: str | Mapping[str, str] | Mapping[int, str] | None = None,
    **settings: Any,
) -> Evaluation | Scored:
    """Score a model beside a baseline.

    A BEIR folder measures retrieval. Otherwise a fine-tuned model is scored on a labelled file, and a masked LM by
    its loss on the text: on a fixed sample of 500,000 tokens, if it has more.
    """
    split = chosen_splits(text, "valid")
    with files.temporary_folder() as scratch, as_files(None, text, scratch) as (_, text), open_session() as session:
        if split:
            fix = "To score another, pass that split alone."
            session.log.emit(Finding("chosen-split", "info", f"The split {split[0]} is scored.", fix))
        given = gather(settings | {"text": path_list(text)})
        from maskwright.data.readers import beir
        from maskwright.inference.onnx_backend import OnnxModel
        from maskwright.inference.predictor import open_source
        from maskwright.planning import corpora
        from maskwright.run import evaluation

        if "text" not in given:
            raise InputError("missing-input", "No text was named.", "Name a file or a folder.")
        corpora.check_inputs(make_settings(given), session.log, session.stop)
        given["text"] = list(map(inputs.cached, given["text"]))
        first, *others = (Path(name).expanduser() for name in given["text"])
        searches = beir.recognises(first) and not others
        session.log.stage(f"loading {model}")
        source = open_source(os.fspath(model), given, session.log)
        if searches and source.task != "embed" and isinstance(source, OnnxModel):  # whose graph gives no states
            source = open_source(os.fspath(model), given, session.log, "torch")
        if label_map and (source.is_masked_lm or searches):
            raise InputError("bad-setting", "--label-map cannot apply: no labels are scored.", "Drop it.")
        if searches:
            return evaluation.retrieval(source, first, given, session)
        if source.is_masked_lm:
            return evaluation.masked_lm(source, given, scratch, session)
        return evaluation.labelled(source, given, label_map, session)
