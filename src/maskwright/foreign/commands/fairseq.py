"""The rules for `fairseq-train` and `fairseq-preprocess`."""

import re

from maskwright.errors import InputError
from maskwright.foreign.commands.translation import NO_WARMUP, Translation

_SIZES = {"roberta": "base", "roberta_base": "base", "roberta_large": "large"}
_SHAPES = {"polynomial_decay": "polynomial", "inverse_sqrt": "inverse-sqrt", "fixed": "constant"}
_OPTIMIZERS = {"adam": "adamw", "lamb": "lamb"}


def train(old: Translation) -> None:
    task = old.value("task")
    if "masked_lm" not in task:
        message = f"This fairseq command trains for the task {task}, and not a masked language model."
        raise InputError("unknown-tool", message, "Only --task masked_lm is translated.")
    if task != "masked_lm" or old.value("criterion", task) != task:
        old.notes.append(f"--task {task}, --criterion {old.value('criterion')}: plain masked LM is trained instead.")
    old.set_text([old.value("DATA")])
    old.notes.append(
        f"fairseq's binary data is not read: put the original text in place of {old.text[0]}. A new tokenizer is "
        "trained, unless you add one, such as --tokenizer FacebookAI/roberta-base."
    )
    architecture = old.value("arch")
    old.options["--size"] = _SIZES.get(architecture, "base")
    if architecture not in _SIZES:
        old.notes.append(f"--arch {architecture} has no counterpart; this is roberta_base. Check the model's size.")
    kept = old.number("leave_unmasked_prob")
    replaced = old.number("random_token_prob")
    if (kept, replaced) != (0.1, 0.1):
        old.options["objective.mask_keep_random"] = f"{1 - kept - replaced:.6g},{kept},{replaced}"
    if old.number("patience") > 0:
        old.options["patience"] = old.value("patience")
    if old.number("save_interval_updates") > 0:
        old.options["--save-every"] = old.value("save_interval_updates")
    _batch_size(old)
    _budget(old)
    _optimizer(old)


def _batch_size(old: Translation) -> None:
    """Translate a batch that is limited in sequences, in tokens, or in both."""
    limits = [old.number("batch_size"), old.number("max_tokens") // max(1, old.number("tokens_per_sample"))]
    sequences = min((limit for limit in limits if limit > 0), default=1)
    # fairseq starts a process for each visible GPU itself.
    devices = int(old.number("distributed_world_size")) or old.launcher.processes or old.launcher.visible_gpus
    old.set_batch_size(sequences * old.number("update_freq"), devices)


def _budget(old: Translation) -> None:
    decay_steps = int(old.number("total_num_update"))
    steps = int(old.number("max_update"))
    if not steps and old.number("max_epoch"):
        old.options["--epochs"] = old.value("max_epoch")
    elif steps or decay_steps:
        old.options["--steps"] = str(steps or decay_steps)
    else:
        old.notes.append("The old command ran without end: add --steps, --epochs or --time.")
    if decay_steps and old.options.get("--steps") != str(decay_steps):
        old.notes.append(
            f"--total-num-update: the old learning rate reached 0 at step {decay_steps:,}. Here it does so at the end "
            f"of the budget; for the same schedule, give --steps {decay_steps}."
        )


def _optimizer(old: Translation) -> None:
    name = old.value("optimizer")
    old.options["optimizer.name"] = _OPTIMIZERS.get(name, "adamw")
    if name not in _OPTIMIZERS:
        old.notes.append(f"--optimizer {name} has no counterpart; AdamW is used.")
    betas = re.findall(r"[\d.]+", old.value("adam_betas"))
    if len(betas) != 2:
        raise InputError("bad-setting", f"--adam-betas is {old.value('adam_betas')!r}.", "Write it as '(0.9, 0.98)'.")
    old.options |= {"optimizer.beta1": betas[0], "optimizer.beta2": betas[1]}
    scheduler = old.value("lr_scheduler")
    old.options["schedule.shape"] = _SHAPES.get(scheduler, "polynomial")
    if scheduler not in _SHAPES:
        old.notes.append(f"--lr-scheduler {scheduler}: the learning rate decays linearly instead.")
    if old.options["--warmup"] == "0":
        old.notes.append(NO_WARMUP)


def preprocess(old: Translation) -> None:
    old.set_text([old.value("trainpref")])
    old.notes.append("`prepare` tokenizes by itself: give it the text as it was before any BPE was applied.")
