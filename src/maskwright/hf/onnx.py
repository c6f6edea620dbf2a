"""Converts an exported Transformers folder to ONNX, and checks the result in onnxruntime."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.hf import verify
from maskwright.model.model import Model
from maskwright.storage.export_folder import ONNX

_TRACED_LENGTH = 12
# Rows and tokens. The last length is beyond the usual local window.
_CHECKED_SHAPES = ((1, 5), (2, 37), (2, 300))
# Relative to the largest output.
_TOLERANCE = 1e-3
# One ONNX file holds at most 2 GB.
_LARGEST_SINGLE_FILE = 1.8e9


class _Graph(nn.Module):
    """A Transformers model that takes its inputs in order, and returns only the named outputs."""

    def __init__(self, hf_model: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.hf_model = hf_model
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.hf_model(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)
        return tuple(result[name] for name in self.outputs)


@torch.no_grad()
def write(transformers: Any, folder: Path, model: Model, vocabulary: Vocabulary) -> None:
    """Add the ONNX model to the folder. It takes any number of rows, of any length."""
    if "phrases" in model.heads:
        raise InputError("bad-setting", "--onnx cannot apply: only Maskwright runs the phrase head.", "Drop it.")
    heads = tuple(head for head in model.heads if head != "pair")
    hf_class = getattr(transformers, model.config.traits.class_name(heads))
    hf_model = hf_class.from_pretrained(folder, attn_implementation="eager")
    example = _inputs(model, vocabulary, _TRACED_LENGTH)
    outputs = {"span": ["start_logits", "end_logits"], "embedding": ["last_hidden_state"]}.get(heads[0], ["logits"])
    graph = _Graph(hf_model, list(example), outputs).eval()
    _convert(graph, example, folder / ONNX)
    session = onnxruntime.InferenceSession(folder / ONNX, providers=["CPUExecutionProvider"])
    for rows, length in _CHECKED_SHAPES:
        batch = {name: values[:rows] for name, values in _inputs(model, vocabulary, length).items()}
        _require_same(graph, session, batch)


def _inputs(model: Model, vocabulary: Vocabulary, length: int) -> dict[str, Tensor]:
    batch = verify.probe(vocabulary, model.config, length)
    return batch | {"langs": batch["attention_mask"].clone()} if len(model.config.languages) > 1 else batch


def _convert(graph: _Graph, example: dict[str, Tensor], path: Path) -> None:
    axes = {0: "batch_size", 1: "sequence_length"}
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                tuple(example.values()),
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=(tuple(axes for _ in example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        message = f"torch cannot convert this model to ONNX: {first_line(error.__cause__ or error)}."
        raise MaskwrightError("export-mismatch", message, "Export without --onnx.") from None
    finally:
        logging.disable(disabled)
    assert program
    # Each node has the stack trace that made it, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path, external_data=sum(weight.nbytes for weight in graph.parameters()) > _LARGEST_SINGLE_FILE)


def _require_same(graph: _Graph, session: Any, batch: dict[str, Tensor]) -> None:
    actual = session.run(None, {name: values.numpy() for name, values in batch.items()})
    for theirs, ours in zip(actual, graph(*batch.values()), strict=True):
        gap = np.abs(theirs - ours.numpy()).max() / max(1.0, float(ours.abs().max()))
        if not gap < _TOLERANCE:
            message = f"onnxruntime's outputs differ by {gap:.2g} on {batch['input_ids'].shape[1]} tokens."
            raise MaskwrightError("export-mismatch", message, "Export without --onnx, and please report this.")
