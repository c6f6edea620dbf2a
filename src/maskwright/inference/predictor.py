"""A finished model, loaded once: its task encodes texts, a backend runs the rows, and the task decodes the outputs."""

import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from maskwright.config.request import gather
from maskwright.config.schema import Settings
from maskwright.data.sampling.packing import Rows
from maskwright.errors import InputError
from maskwright.hf.description import Description
from maskwright.inference.onnx_backend import OnnxModel, open_onnx
from maskwright.storage.files import StrPath
from maskwright.tasks import batches
from maskwright.tasks.base import Options, Task
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.registry import task_class
from maskwright.telemetry.log import Log

if TYPE_CHECKING:
    from maskwright.hf.load import Pretrained
    from maskwright.runtime.device import Device

Backend = Literal["onnx", "torch"]
# A CPU is fastest on a batch that its caches hold. For an accelerator it is a guess.
CPU_ROWS = 32
ACCELERATOR_ROWS = 256


class Predictor:
    """A model that `maskwright.load` has opened. Calls change nothing in it, so threads can share one.

    It has the name of its `task`, its `labels`, and the `backend` that runs it: "onnx" or "torch".
    """

    def __init__(self, source: Description, settings: Settings, device: "Device | None" = None) -> None:
        if not settings.task:
            fix = "Run `maskwright finetune` on it first; or, for masks, use `maskwright fill`."
            raise InputError("bad-model", f"{source.name} has not been fine-tuned, so it has no answers to give.", fix)
        settings.model.language_id(settings.language)  # refuses one that the model lacks
        self.task = settings.task
        self.labels = source.labels
        self.backend: Backend = "onnx" if isinstance(source, OnnxModel) else "torch"
        # The `Task` itself, which encodes the texts and decodes the outputs.
        self.codec = task_class(settings.task)(source.labels, source.vocabulary, settings)
        self._run: Callable[[Rows], np.ndarray]
        if isinstance(source, OnnxModel):
            self._run, self._device_kind = source, "cpu"
        else:
            from maskwright.inference.torch_backend import TorchModel

            model = TorchModel(cast("Pretrained", source), settings, device)
            self._run, self._device_kind = model, model.device.kind

    def predict(
        self, texts: Iterable[Any], *, top: int | None = None, prompt: str | None = None, phrases: bool = False
    ) -> list[dict[str, Any]]:
        """Return one answer for each text, or pair of texts, in order. The options are those of the command."""
        codec = self.codec.asked(Options(top, prompt, phrases))
        return [codec.answer(item, prediction) for item, prediction in self._predictions(codec, texts)]

    def embed(self, texts: Iterable[str], *, prompt: str | None = None) -> np.ndarray:
        """Return an embedding model's vectors as one array, [texts, width]."""
        if self.task != "embed":
            raise InputError("bad-model", f"The model's task is {self.task}: it gives no vectors.", "Call predict.")
        vectors = [vector for _, vector in self._predictions(self.codec.asked(Options(prompt=prompt)), texts)]
        return np.concatenate(vectors) if vectors else np.zeros((0, 0), np.float32)

    def run(self, codec: Task, data: Dataset, after_batch: Callable[[int], None] | None = None) -> list[Any]:
        """Return the predictions for encoded items, which are run in batches of like length."""
        outputs: dict[int, np.ndarray] = {}
        most_rows = CPU_ROWS if self._device_kind == "cpu" else ACCELERATOR_ROWS
        for batch in batches.by_length(range(len(data.rows)), data.lengths, most_rows):
            examples = [data.rows[index] for index in batch]
            rows = batches.collate(examples, codec, codec.settings.language, fixed_shape=self._device_kind == "xla")
            outputs.update(zip(batch, self._run(rows), strict=True))
            if after_batch:
                after_batch(len(batch))
        return codec.decode(data, [outputs[index] for index in range(len(outputs))])

    def _predictions(self, codec: Task, texts: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
        # A string, a dict and a table would yield something other than their texts, and a set has no order.
        is_misleading = isinstance(texts, str | bytes | Mapping | set) or hasattr(texts, "columns")
        if is_misleading or not isinstance(texts, Iterable):
            message = f"The texts must be a list, and not a {type(texts).__name__}."
            raise InputError("bad-input", message, "Pass [text] for one, or a table's column.")
        for items in codec.chunks(map(codec.item, texts)):
            yield from zip(items, self.run(codec, codec.encode(items)), strict=True)


def load(
    model: StrPath,
    *,
    backend: Backend | None = None,
    device: str | None = None,
    language: str | None = None,
    threads: int | None = None,
) -> Predictor:
    """Open a fine-tuned or embedding model for prediction: a run, a Transformers folder or a Hub name.

    A folder's ONNX model is used if there is one, int8 first, on `threads` of the CPU. `backend` insists on "onnx" or
    "torch", as does a `device` other than the CPU. `language` is for XLM.
    """
    given = gather({"device": device, "language": language, "threads": threads})
    source = open_source(os.fspath(model), given, Log(), backend)
    if threads and not isinstance(source, OnnxModel):
        raise InputError("bad-setting", "`threads` cannot apply: torch runs this model.", "Call torch.set_num_threads.")
    return Predictor(source, source.settings(given))


def open_source(name: str, given: Mapping[str, Any], log: Log, backend: Backend | None = None) -> Description:
    """Open a model with the backend that is to run it."""
    if backend not in (None, "onnx", "torch"):
        raise InputError("bad-setting", f"`backend` cannot be {backend!r}.", "Choose from: onnx, torch.")
    suits_onnx = backend != "torch" and given.get("device", "auto") in ("auto", "cpu")
    if suits_onnx and (onnx_model := open_onnx(name, given.get("threads"))):
        log.note(f"Running {onnx_model.path} in onnxruntime, on the CPU.")
        return onnx_model
    if backend == "onnx" or not importlib.util.find_spec("torch"):
        other = "" if backend else ", and torch is not installed"
        message = f"{name} is no local folder with an ONNX model for its task that can run here{other}."
        raise InputError("bad-model", message, "Export it with --onnx, install onnxruntime, and run it on the CPU.")
    from maskwright.hf.load import open_model

    return open_model(name, log)
