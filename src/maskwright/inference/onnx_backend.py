"""Runs an export's ONNX model in onnxruntime, with neither torch nor Transformers."""

import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from maskwright import families
from maskwright.config.architecture import Architecture
from maskwright.data.sampling.packing import Rows
from maskwright.data.tokenizer.vocabulary import as_published
from maskwright.errors import InputError, first_line
from maskwright.hf.description import INPUT_NAMES, Description, described
from maskwright.storage.export_folder import ONNX, ONNX_INT8
from maskwright.storage.output_folder import OutputFolder
from maskwright.tasks.registry import task_class

_OUTPUTS = {"span": ["start_logits", "end_logits"], "embedding": ["sentence_embedding"]}
# On a CPU this kernel takes several times as long as the two that it replaces, which is a third of a small int8 model.
_SLOWER_FUSED = ["SkipLayerNormFusion"]
_OUR_NAMES = {theirs: ours for ours, theirs in INPUT_NAMES.items()}


@dataclass(frozen=True, kw_only=True)
class OnnxModel(Description):
    path: Path
    session: Any
    head: str
    inputs: list[str]
    threads: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be pickled, so another process opens its own."""
        return open_onnx, (str(self.path.absolute().parent), self.threads)

    def __call__(self, rows: Rows) -> np.ndarray:
        """Return a batch's outputs as the model's head gives them."""
        rows = {"segments": np.zeros_like(rows["ids"])} | rows  # which only pairs of texts have
        feed = {name: rows[_OUR_NAMES.get(name, name)] for name in self.inputs}
        outputs = self.session.run(_OUTPUTS.get(self.head, ["logits"]), feed)
        if self.head == "span":
            return np.stack(outputs, -1)
        return np.asarray(outputs[0][:, None] if self.head == "sequence" else outputs[0])


def open_onnx(name: str, threads: int | None = None) -> OnnxModel | None:
    """Open the ONNX model of an export, or of a run's; None unless there is one that suits its task."""
    folder = Path(name).expanduser()
    path = next(filter(None, map(_graph_in, (folder / "model", folder))), None)
    if not (path and importlib.util.find_spec("onnxruntime")):
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    try:
        fields = _description(path.parent)
        if not (task := fields["task_settings"].get("task")):
            return None
        session = onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"], disabled_optimizers=_SLOWER_FUSED
        )
    except Exception as error:  # JSON, the tokenizer and onnxruntime each raise their own
        message = f"Cannot load {path} with the files beside it: {first_line(error)}."
        raise InputError("bad-model", message, "Copy the whole export again, or export it anew.") from None
    head = task_class(task).head
    if not {output.name for output in session.get_outputs()}.issuperset(_OUTPUTS.get(head, ["logits"])):
        return None
    inputs = [each.name for each in session.get_inputs()]
    # Another exporter's graph may want positions, or narrower integers.
    if "position_ids" in inputs or any(each.type != "tensor(int64)" for each in session.get_inputs()):
        return None
    return OnnxModel(name=name, path=path, session=session, head=head, inputs=inputs, threads=threads, **fields)


def _graph_in(folder: Path) -> Path | None:
    """In an export of ours, only the graphs that it wrote count: any other may be of an earlier model."""
    export = OutputFolder(folder, "export")
    names = [name for name in (ONNX_INT8, ONNX) if (folder / name).is_file() and (folder / "tokenizer.json").is_file()]
    return next((folder / name for name in names if not export.marker.exists() or name in export.listed()), None)


def _description(folder: Path) -> dict[str, Any]:
    config, tokenizer_config = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer_config")
    )
    special = {key.removesuffix("_token"): token for key, token in tokenizer_config.items() if isinstance(token, str)}
    positions = config.get("max_position_embeddings", 512)
    if config["model_type"] in families.NAMES:
        positions -= families.get(config["model_type"]).position_offset(config.get("pad_token_id") or 0)
    else:  # only its class knows which rows of its table are positions
        positions = min(positions, tokenizer_config.get("model_max_length", positions))
    language_ids = config.get("lang2id") or {}
    return {
        "config": Architecture(max_positions=positions, languages=sorted(language_ids, key=language_ids.__getitem__)),
        "vocabulary": as_published(Tokenizer.from_file(str(folder / "tokenizer.json")), special),
        **described(folder, config, positions),
    }
