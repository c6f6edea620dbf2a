"""The rules for the fine-tuning scripts of Transformers and BERT."""

import posixpath
import re

from maskwright.foreign.commands import labelled, libraries
from maskwright.foreign.commands.labelled import Files
from maskwright.foreign.commands.translation import Translation

# The folders in which BERT was published, and the same weights on the Hub.
_PUBLISHED = {
    "uncased_L-12_H-768_A-12": "google-bert/bert-base-uncased",
    "cased_L-12_H-768_A-12": "google-bert/bert-base-cased",
    "uncased_L-24_H-1024_A-16": "google-bert/bert-large-uncased",
    "cased_L-24_H-1024_A-16": "google-bert/bert-large-cased",
    "wwm_uncased_L-24_H-1024_A-16": "google-bert/bert-large-uncased-whole-word-masking",
    "wwm_cased_L-24_H-1024_A-16": "google-bert/bert-large-cased-whole-word-masking",
    "multi_cased_L-12_H-768_A-12": "google-bert/bert-base-multilingual-cased",
    "multilingual_L-12_H-768_A-12": "google-bert/bert-base-multilingual-uncased",
    "chinese_L-12_H-768_A-12": "google-bert/bert-base-chinese",
}
_MINIATURE = re.compile(r"uncased_L-(2|4|6|8|10|12)_H-(128_A-2|256_A-4|512_A-8|768_A-12)")
# In tokens, with the special ones. A guess.
_USUAL_QUESTION = 16


def glue(old: Translation) -> None:
    if old.value("data_dir"):
        files = labelled.glue_folder(old)
    elif task := old.value("task_name"):
        files = labelled.glue_on_hub(old, task)
    else:
        files = labelled.named_files(old)
        old.options["--label-column"] = "label"
        old.notes.append(
            "The old script read sentence1 and sentence2, or else the first two columns beside the label. Here they "
            "are inferred and printed; --text-column and --pair-column override that."
        )
    _transformers(old, files)


def ner(old: Translation) -> None:
    folder = old.value("data_dir")
    if folder or "no_trainer" in old.program:  # the others take the model's limit, as `finetune` does
        old.options.setdefault("--seq-len", "128")
    if (kind := old.value("task_name", "ner").lower()) != "ner" and not folder and "--label-column" not in old.options:
        old.options["--label-column"] = f"{kind}_tags"
        old.notes.append(f"--task_name: if there is no column {kind}_tags, the old script took the second. Name that.")
    files = labelled.in_folder(old, "train.txt", "dev.txt", "test.txt") if folder else labelled.named_files(old)
    _transformers(old, files)


def qa(old: Translation) -> None:
    if _trains(old):
        overlap = old.number("doc_stride")
        stride = max(1, int(old.number("max_seq_length") - _USUAL_QUESTION - overlap))
        old.options["stride"] = str(stride)
        old.notes.append(
            f"--doc_stride {overlap:g} was the windows' overlap. stride is the step between their starts: {stride} "
            "beside a usual question. Here they overlap by at least half, so an epoch may have more of them."
        )
    _transformers(old, labelled.named_files(old))


def squad(old: Translation) -> None:
    version = "2.0" if old.is_on("version_2_with_negative") else "1.1"
    folder = old.value("data_dir")
    train, valid = (
        posixpath.join(folder, name) if (name := old.value(flag, f"{split}-v{version}.json" if folder else "")) else ""
        for flag, split in (("train_file", "train"), ("predict_file", "dev"))
    )
    _transformers(old, Files(train, valid if old.is_on("do_eval") or old.value("predict_file") else "", valid))


def bert_classifier(old: Translation) -> None:
    _bert(old, labelled.glue_folder(old))


def bert_squad(old: Translation) -> None:
    questions = old.value("predict_file")
    if questions and _trains(old):
        old.notes.append(f"--predict_file also validates the run. If {questions} has no answers, drop --valid.")
    _bert(old, Files(old.value("train_file"), questions, questions))


def _trains(old: Translation) -> bool:
    if "no_trainer" in old.program:
        return True
    return old.is_on("do_train") or not (old.is_on("do_eval") or old.is_on("do_predict"))


def _transformers(old: Translation, files: Files) -> None:
    model = name = old.value("model_name_or_path")
    for flag in ("tokenizer_name", "config_name"):
        if old.value(flag, name) != name:
            old.notes.append(f"--{flag} is not translated: the model brings its own. Save both in one folder.")
    if ".ckpt" in name:
        model = _in_place_of_checkpoint(old, "model_name_or_path")
    elif name and (revision := old.value("model_revision", "main")) != "main":
        model += f"@{revision}"
    if _trains(old):
        libraries.training(old)
    _commands(old, model, files)


def _bert(old: Translation, files: Files) -> None:
    # BERT itself has one process. The ports that have several give each a batch of this size.
    if old.launcher.processes and _trains(old):
        old.set_batch_size([old.count("train_batch_size")], old.launcher.processes)
    model = old.value("bert_model")
    if not model and old.value("init_checkpoint"):
        model = _in_place_of_checkpoint(old, "init_checkpoint")
    _commands(old, model, files)


def _in_place_of_checkpoint(old: Translation, flag: str) -> str:
    """Return the Hub's name for a TensorFlow checkpoint, or nothing if it is not one of those published."""
    *_, folder, file = re.split(r"[/\\]+", f"/{old.value(flag)}")
    model = _PUBLISHED.get(folder) or (f"google/bert_{folder}" if _MINIATURE.fullmatch(folder) else "")
    # Without training, the tuned weights came from the output folder.
    if model and file.removesuffix(".index") == "bert_model.ckpt" and _trains(old):
        old.notes.append(f"--{flag} is taken to be the published {folder}, which is {model} on the Hub.")
        return model
    old.notes.append(
        f"--{flag}: TensorFlow checkpoints are not read. Convert the model to Transformers' format; the "
        "published ones are on the Hub, such as google-bert/bert-base-uncased."
    )
    return ""


def _commands(old: Translation, model: str, files: Files) -> None:
    """Make a command for each thing that the old one did. Training includes scoring."""
    if not model:
        model = "MODEL"
        old.notes.append("Replace MODEL with a run, a Transformers folder or a Hub name.")
    task = old.options.get("--task")
    if task not in ("answer", "regress") and (length := old.options.get("--seq-len")):
        old.notes.append(f"The old script cut texts at {length} tokens. Here a longer one is read in several windows.")
    layout = {key: value for key, value in old.options.items() if key in labelled.LAYOUT_OPTIONS}
    test_layout = {key: value for key, value in layout.items() if key != "--label-column"} | (files.test_layout or {})
    evaluates = old.is_on("do_eval")
    if _trains(old):
        old.command, old.text = ["finetune", model, "--train"], [_named(old, files.train, "training")]
        if files.valid:
            old.options = {"--valid": files.valid} | old.options
        else:
            old.notes.append("Without --valid, a tenth of the training examples is held out for validation.")
        model = old.options.setdefault("--out", "run")
    else:  # so that a note names them
        old.read -= {"train_file"} if evaluates else {"train_file", "validation_file"}
    if evaluates and not _trains(old):
        old.evaluate_only(model)
        old.text = [_named(old, files.valid, "validation")]
        old.options |= layout
    if not old.is_on("do_predict"):
        return
    test = _named(old, files.test, "test")
    old.notes.append("--do_predict: `predict` prints JSON Lines, or writes them to --out. `evaluate` gives scores.")
    if old.text:
        old.prediction = (model, test, test_layout)
    else:
        old.command, old.text, old.options = ["predict", model], [test], test_layout


def _named(old: Translation, file: str, purpose: str) -> str:
    if not file:
        old.notes.append(f"Replace {purpose.upper()}_FILE with your {purpose} examples.")
    return file or f"{purpose.upper()}_FILE"
