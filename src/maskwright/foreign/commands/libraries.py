"""The rules for the libraries' trainers: Transformers' masked-LM scripts, and `fairseq-train`."""

import posixpath
import re

from maskwright import families
from maskwright.errors import InputError
from maskwright.foreign.commands.translation import Translation

_SAME_AS_ROBERTA = ("camembert", "xlm-roberta")
# A published model's name, such as google-bert/bert-base-cased.
_PUBLISHED = re.compile(r"(?:[\w-]+/)?(modernbert|bert|roberta|albert|xlm-roberta|camembert)-(base|x{0,2}large)[\w-]*")


def transformers(old: Translation) -> None:
    if not old.is_on("mlm") and old.program == "run_language_modeling.py":
        message = "Without --mlm, run_language_modeling.py trains a causal language model, such as GPT-2."
        raise InputError("unknown-tool", message, "Maskwright trains encoders. Add --mlm if that is what was meant.")
    old.options["--seq-len"] = old.count("max_seq_length") or "512"
    if not old.count("max_seq_length"):
        old.notes.append("No length is given, so the old script took the tokenizer's limit. That is 512 for most.")
    trains, evaluates = old.is_on("do_train"), old.is_on("do_eval")
    dataset = _dataset(old)
    if evaluates and not trains:
        old.text = [old.value("validation_file") or dataset]
        old.evaluate_only(old.value("model_name_or_path"))
        return
    old.text = [dataset or old.value("train_file")]
    if old.is_on("line_by_line"):
        old.options["--documents"] = "line"
    _model(old)
    training(old)


def training(old: Translation) -> None:
    """Translate the batch, the budget and the optimizer, which all of Transformers' scripts give alike."""
    _batch_and_budget(old)
    _warmup(old)
    if not old.value("optim", "adamw").startswith("adamw"):
        old.notes.append(f"--optim {old.value('optim')} has no counterpart; AdamW is used.")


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


def _batch_and_budget(old: Translation) -> None:
    per_device = [old.count("per_device_train_batch_size"), old.count("gradient_accumulation_steps")]
    # Without a launcher, the Trainer gives each visible GPU a batch.
    old.set_batch_size(per_device, old.launcher.processes or old.launcher.visible_gpus)
    if steps := old.count("max_steps"):
        old.options["--steps"] = steps
    else:
        old.options["--epochs"] = old.value("num_train_epochs")
    # The Trainer takes a value below 1 as a share of the run.
    for flag, key in (("save_steps", "--save-every"), ("eval_steps", "eval_every")):
        if steps := old.count(flag):
            old.options[key] = steps
        elif flag in old.old:
            old.notes.append(f"--{flag} {old.value(flag)} is no number of steps, and was not translated.")


def _warmup(old: Translation) -> None:
    if steps := old.count("warmup_steps"):
        old.options["--warmup"] = steps
    elif not old.is_known("warmup_ratio"):
        old.options["schedule.warmup_share"] = old.value("warmup_ratio")
    elif (share := old.number("warmup_steps") or old.number("warmup_ratio")) > 0:
        old.options["schedule.warmup_share"] = str(share)
    else:
        old.options["--warmup"] = "0"
    if old.value("lr_scheduler_type") == "constant" and old.options.get("--warmup") != "0":
        old.notes.append("--lr_scheduler_type constant ignored the warm-up, which is kept here.")


def fairseq(old: Translation) -> None:
    task = old.value("task")
    if "masked_lm" not in task:
        message = f"This fairseq command trains for the task {task}, and not a masked language model."
        raise InputError("unknown-tool", message, "Only --task masked_lm is translated.")
    if task != "masked_lm" or old.value("criterion", task) != task:
        old.notes.append(f"--task {task}, --criterion {old.value('criterion')}: plain masked LM is trained instead.")
    kept, replaced = old.number("leave_unmasked_prob"), old.number("random_token_prob")
    if (kept, replaced) != (0.1, 0.1):
        old.options["objective.mask_keep_random"] = f"{1 - kept - replaced:.6g},{kept},{replaced}"
    for flag, key in (("patience", "patience"), ("save_interval_updates", "--save-every")):
        if count := old.count(flag):
            old.options[key] = count
    betas = re.findall(r"[\d.]+", old.value("adam_betas"))
    if len(betas) != 2:
        raise InputError("bad-setting", f"--adam-betas is {old.value('adam_betas')!r}.", "Write it as '(0.9, 0.98)'.")
    old.options |= {"optimizer.beta1": betas[0], "optimizer.beta2": betas[1]}
    # A batch is limited in sequences, in tokens, or in both. fairseq starts a process for each visible GPU itself.
    sequences = old.count("batch_size")
    if old.count("max_tokens"):
        limits = [old.number("batch_size"), old.number("max_tokens") // max(1, old.number("tokens_per_sample"))]
        sequences = str(int(min((limit for limit in limits if limit > 0), default=1)))
    devices = int(old.number("distributed_world_size")) or old.launcher.processes or old.launcher.visible_gpus
    old.set_batch_size([sequences, old.count("update_freq")], devices)
    _fairseq_budget(old)


def _fairseq_budget(old: Translation) -> None:
    steps, decay_steps = old.count("max_update"), old.count("total_num_update")
    if not steps and old.count("max_epoch"):
        old.options["--epochs"] = old.value("max_epoch")
    elif steps or decay_steps:
        old.options["--steps"] = steps or decay_steps
    else:
        old.notes.append("The old command ran without end: add --steps, --epochs or --time.")
    if decay_steps and old.options.get("--steps") != decay_steps:
        old.notes.append(
            f"--total-num-update: the old learning rate reached 0 at step {decay_steps}. Here it does so at the end "
            f"of the budget; for the same schedule, give --steps {decay_steps}."
        )
