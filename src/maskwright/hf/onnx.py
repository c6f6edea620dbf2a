"""Converts a model to ONNX, with Transformers' names for its inputs and outputs, and checks it in onnxruntime."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx.shape_inference import InferenceError
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from maskwright.config.schema import Settings
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import MaskwrightError, first_line
from maskwright.hf import verify
from maskwright.hf.description import INPUT_NAMES
from maskwright.hf.stock import StockModel
from maskwright.model.encoder import Inputs
from maskwright.model.heads import text_vectors
from maskwright.model.model import Model

_TRACED_LENGTH = 12
# Rows and tokens. The last length is beyond the usual local window.
_CHECKED_SHAPES = ((1, 5), (2, 37), (2, 300))
# Relative to the largest output.
_TOLERANCE = 1e-3
# One ONNX file holds at most 2 GB.
_LARGEST_SINGLE_FILE = 1.8e9


class _Graph(nn.Module):
    def __init__(self, model: Model, head: str, settings: Settings) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.settings = settings

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        if self.head == "words" and self.settings.objective.names == ["clm"]:
            inputs = {**inputs, "causal": torch.ones_like(inputs["ids"][:, 0], dtype=torch.bool)}
        outputs = self.model.outputs(inputs, self.head)
        if self.head == "span":
            return {"start_logits": outputs[..., 0], "end_logits": outputs[..., 1]}
        if self.head != "embedding":
            return {"logits": outputs[:, 0] if self.head == "sequence" else outputs}
        embedding = self.settings.embedding
        pooled = {"sentence_embedding": text_vectors(outputs, inputs, embedding)} if embedding.pooling else {}
        return {"last_hidden_state": outputs, **pooled}

    def example(self, vocabulary: Vocabulary, length: int) -> dict[str, Tensor]:
        inputs = verify.probe(vocabulary, self.model.config, length)
        if self.settings.embedding.prompts and not self.settings.embedding.pool_prompt:
            inputs["unpooled"] = torch.ones(len(inputs["ids"]), 1, dtype=torch.int64)
        for head in self.model.head_objects.values():
            inputs |= head.example_inputs(inputs["ids"])
        return inputs


@torch.no_grad()
def write(path: Path, model: Model, head: str, settings: Settings, vocabulary: Vocabulary) -> None:
    """Write the graph that gives this head's outputs. It takes any number of rows, of any length."""
    if isinstance(model, StockModel):
        model.hf_model.set_attn_implementation("eager")
    graph = _Graph(model, head, settings).eval()
    _convert(graph, graph.example(vocabulary, _TRACED_LENGTH), path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows, length in _CHECKED_SHAPES:
        inputs = {name: values[:rows] for name, values in graph.example(vocabulary, length).items()}
        actual = session.run(None, {INPUT_NAMES.get(name, name): values.numpy() for name, values in inputs.items()})
        for theirs, ours in zip(actual, graph(inputs).values(), strict=True):
            gap = np.abs(theirs - ours.numpy()).max() / max(1.0, float(ours.abs().max()))
            if not gap < _TOLERANCE:
                message = f"onnxruntime's outputs differ by {gap:.2g} on {inputs['ids'].shape[1]} tokens."
                raise MaskwrightError("export-mismatch", message, "Export without --onnx, and please report this.")


def quantise(path: Path, target: Path) -> None:
    """Write the graph with integer weights. Activations are quantised as it runs, so it needs no calibration."""
    # Without VNNI, x86 adds pairs of products in 16 bits. Weights within ±64 keep 2 × 255 × 64 from saturating those.
    try:
        with _quiet():
            quantize_dynamic(path, target, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
    except (ValueError, RuntimeError, AssertionError, InferenceError) as error:
        message = f"onnxruntime cannot quantise this model: {first_line(error)}."
        raise MaskwrightError("export-mismatch", message, "Export without --int8.") from None


@contextmanager
def _quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # Logging without a handler would install one for the whole program.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(disabled)


def _convert(graph: _Graph, example: dict[str, Tensor], path: Path) -> None:
    lengths = {name: "sequence_length" if name in INPUT_NAMES else f"{name}_length" for name in example}
    axes = {name: {0: "batch_size"} | ({1: lengths[name]} if example[name].shape[1] > 1 else {}) for name in example}
    try:
        with _quiet():
            program = torch.onnx.export(
                graph,
                kwargs={"inputs": example},
                input_names=[INPUT_NAMES.get(name, name) for name in example],
                output_names=list(graph(example)),
                dynamic_shapes={"inputs": axes},
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        message = f"torch cannot convert this model to ONNX: {first_line(error.__cause__ or error)}."
        raise MaskwrightError("export-mismatch", message, "Export without --onnx.") from None
    assert program
    # Each node has the stack trace that made it, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path, external_data=sum(weight.nbytes for weight in graph.parameters()) > _LARGEST_SINGLE_FILE)
