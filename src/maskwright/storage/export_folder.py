"""The files of an export: their names, which of them are in the way of a new one, and whether they are intact."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from maskwright.errors import InputError
from maskwright.storage import files, output_folder
from maskwright.storage.output_folder import OutputFolder

CARD = "README.md"
# The weights of a head that no Transformers class holds.
HEAD_FILES = ("head.safetensors", "phrase_head.safetensors")
ONNX = "model.onnx"
ONNX_INT8 = "model_int8.onnx"
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
_REQUIRED = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_MODEL_FILES = (*_REQUIRED, *HEAD_FILES)


def require_replaceable(folder: Path, *, in_run: bool, with_onnx: bool = False, with_int8: bool = False) -> None:
    """Refuse a folder where an export cannot be written, or would overwrite what is not ours.

    In its own run's folder an edited card is no obstacle: it is kept, and still describes the same run.
    """
    files.require_writable(folder)
    export = OutputFolder(folder, "export")
    if not (in_run or export.is_ours()):
        output_folder.require_empty(folder)
    # People put an ONNX model of their own beside ours, which is in the way only of an export that has one too.
    onnx_files = [ONNX, f"{ONNX}.data"] * with_onnx + [ONNX_INT8] * with_int8
    export.require_own([*_MODEL_FILES, *onnx_files, *(() if in_run else [CARD])])


def is_complete(folder: Path) -> bool:
    """Say whether a run's export is all there. Raises an error if one of its files is damaged."""
    export = OutputFolder(folder, "export")
    for name in export.foreign(_MODEL_FILES):
        # People edit the JSON files by hand, but not the weights.
        if name.endswith(".safetensors") or not files.opens(folder / name):
            message = f"{folder / name} is not what was exported: it is damaged, or has been replaced."
            fix = "Delete it or move it away, and repeat the command: it is rebuilt from the checkpoint."
            raise InputError("damaged-export", message, fix)
    listed = export.listed()
    was_interrupted = any(len(checksums) > 1 for checksums in listed.values())
    return not was_interrupted and all((folder / name).exists() for name in {*_REQUIRED, *listed} - {CARD})


def remove(folder: Path) -> None:
    """Delete an export's files, apart from those that the user has changed."""
    export = OutputFolder(folder, "export")
    if export.marker.exists():
        names = export.listed().keys() - export.foreign(export.listed())
        files.remove(folder / name for name in (*names, export.marker.name))
        for each in ((folder / POOLING).parent, folder):
            with suppress(OSError):
                each.rmdir()


def replacing(folder: Path) -> AbstractContextManager[Path]:
    """Give the empty draft of an export, which takes the place of the earlier one. An edited card is kept."""
    return OutputFolder(folder, "export").replacing(editable=[CARD])
