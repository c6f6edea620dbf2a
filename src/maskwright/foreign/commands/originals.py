"""The rules for the original trainers: BERT, ALBERT, NVIDIA's two phases, XLM and SentiBERT."""

import json
import posixpath
from functools import partial

from maskwright.errors import InputError
from maskwright.foreign.commands.translation import Translation

_XLM_SHAPES = {"adam": "constant", "adam_inverse_sqrt": "inverse-sqrt", "adam_cosine": "polynomial"}
_XLM_OPTIMIZER = {"lr": "--lr", "warmup_updates": "--warmup"}
_XLM_OPTIMIZER |= {key: f"optimizer.{key}" for key in ("beta1", "beta2", "eps", "weight_decay")}


def bert(old: Translation) -> None:
    """Translate what the TensorFlow trainers, which read TFRecords, have in common."""
    if not old.is_on("do_train") and ("do_train" in old.old or old.is_on("do_eval")):
        old.evaluate_only()
        old.notes.append("Give the original text in place of any TFRecords.")
        return
    if old.options.get("--from"):
        old.options.pop("--config", None)
        old.notes.append("--init_checkpoint: --from needs the Transformers format, not a TensorFlow checkpoint.")
    elif "--config" not in old.options:
        old.options["--size"] = "base"
    # Just under the usual mask rate of 15%, to allow for rounding.
    if old.number("max_predictions_per_seq") >= 0.14 * old.number("max_seq_length") > 0:
        old.options["objective.max_predictions"] = old.value("max_predictions_per_seq")
    elif "max_predictions_per_seq" in old.old:
        old.notes.append("--max_predictions_per_seq would cap masking far below 15%, so it is left out.")
    # These limits are guesses.
    if not all(map(old.is_known, ("keep_checkpoint_max", "train_batch_size", "learning_rate"))):
        return
    if (kept := old.number("keep_checkpoint_max")) > 20:
        old.notes.append(f"--keep_checkpoint_max {kept:g} takes much disk; the default, 2, is enough.")
    if old.number("train_batch_size") < 256 and (rate := old.number("learning_rate")) > 1e-3:
        old.notes.append(f"The rate {rate:g} is one for batches of thousands; without --lr, one is chosen.")


def two_phases(old: Translation) -> None:
    """Translate a script that trains at sequence length 128 and then 512.

    Its batch size and learning rate are per device, and the second phase's steps follow from the first's.
    """
    gpus = int(old.number("NUM_GPUS"))
    steps = int(old.number("TRAIN_STEPS"))
    batches = [
        int(old.number(f"TRAIN_BATCH_SIZE_PHASE{n}") * old.number(f"NUM_ACCUMULATION_STEPS_PHASE{n}")) * gpus
        for n in (1, 2)
    ]
    lengths = [steps * 9 // 10, steps // 10 * batches[0] // max(1, batches[1])]
    phases = [
        {
            "share": max(1, lengths[index]),
            "seq_len": seq_len,
            "batch_size": batches[index],
            "lr": round(old.number(f"LEARNING_RATE_PHASE{index + 1}") * gpus, 10),
            "warmup": int(old.number(f"WARMUP_STEPS_PHASE{index + 1}")),
        }
        for index, seq_len in enumerate((128, 512))
    ]
    first = {key: phases[0].pop(key) for key in ("seq_len", "batch_size", "lr", "warmup")}
    old.options |= {f"--{key.replace('_', '-')}": str(value) for key, value in first.items()}
    old.options |= {"--steps": str(sum(lengths)), "phases": json.dumps(phases)}
    old.notes.append(f"Batches and rates were per device; these are global, for NUM_GPUS={gpus}. Every GPU is used.")


def xlm(old: Translation) -> None:
    """Translate XLM's train.py, which counts its batch size and epoch size per process."""
    if old.is_on("eval_only"):
        old.evaluate_only()
        return
    processes = old.launcher.processes or 1
    old.set_batch_size([old.count("batch_size"), old.count("accumulate_gradients")], processes)
    batch = int(old.number("batch_size") * old.number("accumulate_gradients")) * processes
    epoch = max(1, int(old.number("epoch_size")) * processes // max(1, batch))
    if old.number("epoch_size") < 0:
        old.notes.append("--epoch_size -1 meant the whole parallel corpus: replace --steps with --epochs.")
    steps = [(kind, part) for kind in ("mlm", "clm") for part in old.value(f"{kind}_steps").split(",") if part]
    names = dict.fromkeys("tlm" if "-" in part and kind == "mlm" else kind for kind, part in steps)
    old.options |= {
        "--out": posixpath.join(old.value("dump_path"), old.value("exp_name")).removeprefix("./"),
        "--steps": str(epoch * int(old.number("max_epoch"))),
        "eval_every": str(epoch),
        "objective.names": ",".join(names or ["mlm"]),
        "objective.language_power": str(max(0, old.number("lg_sampling_factor"))),
        "model.activation": "gelu" if old.is_on("gelu_activation") else "relu",
    }
    if criterion := old.value("stopping_criterion"):
        if not (epochs_without_gain := criterion.rpartition(",")[2]).isdecimal():
            message = f"stopping_criterion is {criterion!r}, which ends in no number of epochs."
            raise InputError("bad-setting", message, "Write it as XLM does, such as _valid_mlm_ppl,25.")
        old.options["patience"] = str(int(epochs_without_gain) + 1)
    if old.value("validation_metrics"):
        old.options["keep_best"] = "true"
    _xlm_optimizer(old)
    in_data = partial(posixpath.join, old.value("data_path", "data"))
    languages = old.value("lgs", "en").split("-")
    if steps and {part for _, part in steps if "-" not in part} != set(languages):
        old.notes.append("--mlm_steps and --clm_steps name other languages than --lgs; here each of --lgs is trained.")
    if len(languages) == 1:
        old.text = [in_data(f"train.{languages[0]}.pth")]
        old.options |= {"--valid": in_data(f"valid.{languages[0]}.pth"), "--language": languages[0]}
    else:
        sources = [{"path": in_data(f"train.{name}.pth"), "language": name} for name in languages]
        for pair in sorted({"-".join(sorted(part.split("-"))) for _, part in steps if "-" in part}):
            sides = [in_data(f"train.{pair}.{name}.pth") for name in pair.split("-")]
            sources.append({"path": sides[0], "aligned": sides[1]})
        old.text = ["sources.yaml"]
        old.notes.append(f"Write this to sources.yaml first: sources: {json.dumps(sources)}")
    old.notes.append(f"A new tokenizer is trained. For XLM's, add --tokenizer {in_data('codes')} (beside its `vocab`).")


def _xlm_optimizer(old: Translation) -> None:
    """Translate XLM's `--optimizer name,key=value,...` into optimizer and schedule settings."""
    name, *parts = old.value("optimizer").split(",")
    if name not in _XLM_SHAPES:
        raise InputError("bad-setting", f"--optimizer {name} has no counterpart.", "Use adam_inverse_sqrt,lr=0.0001.")
    old.options |= {"schedule.shape": _XLM_SHAPES[name], "--warmup": "0" if name == "adam" else "4000"}
    for part in parts:
        key, _, value = part.partition("=")
        if key in _XLM_OPTIMIZER:
            old.options[_XLM_OPTIMIZER[key]] = value
        else:
            old.notes.append(f"--optimizer's {key} has no counterpart, and was not translated.")
    if name == "adam_cosine":
        old.notes.append("--optimizer adam_cosine: the rate decays linearly instead.")


def sentibert(old: Translation) -> None:
    model = old.value("bert_model")
    old.options["--from"] = f"google-bert/{model}" if model.startswith("bert-") else model


def create_data(old: Translation) -> None:
    """Translate a script that writes TFRecords into `prepare`."""
    if output := old.value("output_file"):
        old.options["--out"] = posixpath.splitext(output.split(",")[0])[0] + "-corpus"
