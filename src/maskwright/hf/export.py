"""Writes a stock Transformers folder. It is reloaded and compared before it takes its place."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from maskwright.config.schema import Settings
from maskwright.errors import InputError, MaskwrightError
from maskwright.health.verdict import Outcome
from maskwright.hf import convert, mean_layer, model_card, sentence, stock, tokenizers, verify
from maskwright.hf.hub import quiet_transformers
from maskwright.hf.load import Pretrained, task_head
from maskwright.model.model import Model, assembled, exported_heads
from maskwright.runtime.signals import StopFlag
from maskwright.storage import checkpoint_format, export_folder, files
from maskwright.tasks.registry import task_class


def export_model(
    source: Pretrained,
    folder: Path,
    outcome: Outcome,
    stop: StopFlag,
    with_onnx: bool = False,
    check_int8: Callable[[Path], Outcome] | None = None,
) -> None:
    """Write a checkpoint's model or a published one to the folder, with the outcome of any run in the model card.

    `check_int8` adds an int8 graph. It gets the draft folder, and returns the outcome for the card or raises an error.
    """
    if isinstance(origin := source.origin, Path):
        is_causal = sentence.read_json(origin / "config.json").get("causal")  # as XLM says it
        settings = source.settings({"objective.names": ["clm"]} if is_causal else {})
        model = _with_own_head(source, settings)
        spent = None
    else:
        settings = origin.settings
        model = _as_trained(source, exported_heads(origin.heads))
        spent = origin.state.spent
    of_task = task_class(settings.task).hf_config if settings.task else {}
    activation = of_task if source.activation is None else source.activation
    vocabulary = source.vocabulary
    in_stock_form = mean_layer.added(model)
    # So that a pipeline which truncates reads as much at once as `predict` does.
    window = source.task_settings.get("seq_len", settings.seq_len)
    longest_input = window if "sequence" in model.heads else source.config.max_positions
    try:
        with export_folder.replacing(folder) as draft, stop.at_once("exporting"), quiet_transformers() as transformers:
            _hf_config(transformers, in_stock_form, source, settings, activation).save_pretrained(draft)
            _save_tensors(convert.weights_to_hf(in_stock_form, vocabulary.ids["pad"]), draft / "model.safetensors")
            if apart := model.weights_apart():
                (file,) = set(apart.values())
                _save_tensors({name: model.state_dict()[name] for name in apart}, draft / file)
            if settings.embedding.pooling:
                sentence.write(draft, settings)
            tokenizers.save(vocabulary, source.config, draft, longest_input)
            if problem := verify.difference(transformers, draft, model, vocabulary):
                message = f"Transformers {transformers.__version__} does not reproduce the exported model: {problem}."
                raise MaskwrightError("export-mismatch", message, "The checkpoints are intact. Please report this.")
            if with_onnx:
                from maskwright.hf import onnx  # needs its extra

                head = task_head(source.task) if source.task else model.heads[0]
                onnx.write(draft / export_folder.ONNX, model, head, settings, vocabulary)
                if check_int8:
                    onnx.quantise(draft / export_folder.ONNX, draft / export_folder.ONNX_INT8)
                    outcome = check_int8(draft)
            card = model_card.text(settings, model.heads, source.provenance, vocabulary, outcome, window, spent)
            (draft / export_folder.CARD).write_text(card, encoding="utf-8")
    except (OSError, safetensors.SafetensorError) as error:
        needed = checkpoint_format.size_of({"model": model.state_dict()})
        raise files.write_failure(error, "the model", folder.parent, needed) from None


def _as_trained(source: Pretrained, heads: list[str]) -> Model:
    if source.config.traits.is_stock:
        return source.with_heads(*heads)
    return assembled(source.config, heads, len(source.labels), source.read_weights)


def _with_own_head(source: Pretrained, settings: Settings) -> Model:
    if settings.task:
        return source.with_heads(task_head(settings.task))
    with suppress(InputError):
        return source.with_heads("replaced" if source.config.traits.detection_head else "words")
    return source.with_heads("embedding")  # the encoder alone


def _save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def _hf_config(
    transformers: Any, model: Model, source: Pretrained, settings: Settings, activation: Mapping[str, Any]
) -> Any:
    config = model.config
    values: dict[str, Any] = {"dtype": "float32", **activation}
    if source.task_settings:
        values["maskwright"] = source.task_settings
    if config.layers > source.config.layers:
        values[mean_layer.KEY] = True
    if source.labels:
        values["id2label"] = dict(enumerate(source.labels))
        values["label2id"] = {label: index for index, label in enumerate(source.labels)}
    if isinstance(model, stock.StockModel):
        return stock.hf_config(transformers, config, values | {"architectures": [type(model.hf_model).__name__]})
    # As on the Hub, a model with a pair head is listed as a masked LM, which is how pipelines use it.
    values["architectures"] = [config.traits.class_name(tuple(head for head in model.heads if head != "pair"))]
    if config.traits.languages:
        values["causal"] = settings.objective.names == ["clm"] and "words" in model.heads
    values = convert.config_to_hf(config, source.vocabulary.ids) | values
    hf_config = transformers.AutoConfig.for_model(config.family, **values)
    # The class drops the keys that only Transformers 4 reads.
    hf_config.update({key: value for key, value in values.items() if not hasattr(hf_config, key)})
    return hf_config
