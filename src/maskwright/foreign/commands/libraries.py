"""The rule for Transformers' `run_mlm.py` and `run_language_modeling.py`."""

import posixpath
import re

from maskwright import families
from maskwright.errors import InputError
from maskwright.foreign.commands.translation import NO_WARMUP, Translation

_SAME_AS_ROBERTA = ("camembert", "xlm-roberta")
# A published model's name, such as google-bert/bert-base-cased.
_PUBLISHED = re.compile(r"(?:[\w-]+/)?(modernbert|bert|roberta|albert|xlm-roberta|camembert)-(base|x{0,2}large)[\w-]*")
_SHAPES = {
    "linear": "polynomial",
    "polynomial": "polynomial",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "inverse_sqrt": "inverse-sqrt",
    "warmup_stable_decay": "wsd",
}


def masked_lm(old: Translation) -> None:
    if not old.is_on("mlm") and old.program == "run_language_modeling.py":
        message = "Without --mlm, run_language_modeling.py trains a causal language model, such as GPT-2."
        raise InputError("unknown-tool", message, "Maskwright trains encoders. Add --mlm if that is what was meant.")
    seq_len = int(old.number("max_seq_length"))
    old.options["--seq-len"] = str(seq_len if seq_len > 0 else 512)
    if seq_len <= 0:
        old.notes.append("No length is given, so the old script took the tokenizer's limit. That is 512 for most.")
    dataset = _dataset(old)
    if old.is_on("do_eval") and not old.is_on("do_train"):
        old.evaluate_only(old.value("model_name_or_path"), [old.value("validation_file") or dataset])
        return
    old.read.add("do_train")
    old.set_text([dataset or old.value("train_file")])
    if old.is_on("line_by_line"):
        old.options["--documents"] = "line"
    _model(old)
    _budget(old)
    _schedule(old)


def _dataset(old: Translation) -> str:
    """Return the address of the data set on the Hub, or its folder if the name is a path."""
    name = old.value("dataset_name")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return name
    if "/" not in name:
        old.notes.append(f"--dataset_name: replace OWNER with the owner of {name}, as its page on the Hub gives it.")
        name = f"OWNER/{name}"
    if config := old.value("dataset_config_name"):
        old.notes.append(f"--dataset_config_name: {config} is taken to be a folder of the data set, as it mostly is.")
    return f"hf://datasets/{name}/{config}".rstrip("/")


def _model(old: Translation) -> None:
    """Translate the model to continue, or else the shape of a new one."""
    if start := old.options.get("--from"):
        old.read.add("model_type")
        if old.options.get("--tokenizer") == start:
            old.read.add("tokenizer_name")
            del old.options["--tokenizer"]
        return
    config = old.value("config_name")
    published = _PUBLISHED.fullmatch(config.lower())
    family = old.value("model_type") or (published[1] if published else "")
    family = "roberta" if family in _SAME_AS_ROBERTA else family
    if family and family not in families.NAMES:
        message = f"--model_type {family} is not an architecture that Maskwright can train from scratch."
        raise InputError("bad-setting", message, f"Choose from: {', '.join(families.NAMES)}.")
    if family:
        old.options["--recipe"] = families.get(family).recipe
    if config and not published:
        old.options["--config"] = config if config.endswith(".json") else posixpath.join(config, "config.json")
    else:
        old.options["--size"] = published[2] if published else "base"
    keys = {theirs: ours for ours, theirs in families.get(family or "bert").config_keys.items()}
    for override in filter(None, old.value("config_overrides").split(",")):
        key, _, value = override.strip().partition("=")
        if key in keys:
            old.options[f"model.{keys[key]}"] = value
        else:
            old.notes.append(f"--config_overrides: {key} has no counterpart, and was not translated.")


def _budget(old: Translation) -> None:
    per_device = old.number("per_device_train_batch_size") * old.number("gradient_accumulation_steps")
    # Without a launcher, the Trainer gives each visible GPU a batch.
    old.set_batch_size(per_device, old.launcher.processes or old.launcher.visible_gpus)
    if old.number("max_steps") > 0:
        old.options["--steps"] = str(int(old.number("max_steps")))
    else:
        old.options["--epochs"] = old.value("num_train_epochs")
    # The Trainer takes a value below 1 as a share of the run.
    for flag, key in (("save_steps", "--save-every"), ("eval_steps", "eval_every")):
        if flag in old.old and old.number(flag) >= 1:
            old.options[key] = str(int(old.number(flag)))
        elif flag in old.old:
            old.notes.append(f"--{flag} {old.value(flag)} is no number of steps, and was not translated.")


def _schedule(old: Translation) -> None:
    name = old.value("lr_scheduler_type")
    old.options["schedule.shape"] = _SHAPES.get(name, "polynomial")
    if name not in _SHAPES:
        old.notes.append(f"--lr_scheduler_type {name}: the learning rate decays linearly instead.")
    warmup = old.number("warmup_steps") or old.number("warmup_ratio")
    if name == "constant" and warmup:
        old.notes.append("--lr_scheduler_type constant ignored the warm-up, which is kept here.")
    if 0 < warmup < 1:
        old.options["schedule.warmup_share"] = str(warmup)
    else:
        old.options["--warmup"] = str(int(warmup))
    if not warmup and "--from" not in old.options and old.options.get("--recipe") != "modern":
        old.notes.append(NO_WARMUP)
    if not old.value("optim", "adamw").startswith("adamw"):
        old.notes.append(f"--optim {old.value('optim')} has no counterpart; AdamW is used.")
