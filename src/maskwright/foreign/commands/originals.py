"""The rules for the original trainers: BERT, ALBERT, NVIDIA's two phases, XLM and SentiBERT."""

import json
import posixpath
from functools import partial

from maskwright.errors import InputError
from maskwright.foreign.commands.translation import NO_WARMUP, Translation


def _inputs(old: Translation) -> list[str]:
    return (old.value("input_file") or old.value("input_files")).split(",")


def bert(old: Translation) -> None:
    """Translate what the TensorFlow trainers, which read TFRecords, have in common."""
    is_asked_to_train = old.is_on("do_train")
    if not is_asked_to_train and ("do_train" in old.old or old.is_on("do_eval")):
        old.evaluate_only("", _inputs(old))
        old.notes.append("Give the original text in place of any TFRecords.")
        return
    old.set_text(_inputs(old))
    old.notes.append(
        "The original text is the best input, and far smaller. To read the TFRecords instead, add the vocabulary that "
        "made them: --tokenizer vocab.txt (or the .model file)."
    )
    if old.options.get("--from"):
        old.options.pop("--config", None)
        old.notes.append(
            "--init_checkpoint: --from needs a Transformers folder or a Hub name, not a TensorFlow checkpoint."
        )
    elif "--config" not in old.options:
        old.options["--size"] = "base"
    if "max_predictions_per_seq" in old.old:
        # Just under the usual mask rate of 15%, to allow for rounding.
        if old.number("max_predictions_per_seq") < 0.14 * old.number("max_seq_length"):
            old.notes.append("--max_predictions_per_seq would cap masking far below 15%, so it is left out.")
        else:
            old.options["objective.max_predictions"] = old.value("max_predictions_per_seq")
    if old.options.get("--warmup") == "0":
        old.notes.append(NO_WARMUP)


def albert(old: Translation) -> None:
    bert(old)
    if "keep_checkpoints" in old.options and old.number("keep_checkpoint_max") > 20:  # a guess
        old.notes.append(
            f"--keep_checkpoint_max {old.value('keep_checkpoint_max')} takes much disk; the default, 2, is enough."
        )


def albert_tf2(old: Translation) -> None:
    bert(old)
    if old.command == "evaluate":
        return
    old.options["optimizer.name"] = old.value("optimizer").lower()
    old.notes.append("--optimizer: the old script ran AdamW even when asked for LAMB. Here LAMB is LAMB.")
    if old.number("train_batch_size") < 256 and old.number("learning_rate") > 1e-3:  # both guesses
        old.notes.append(
            f"The rate {old.value('learning_rate')} was tuned for batches of 4096; without --lr, one is chosen."
        )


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
    old.options |= {
        "--steps": str(sum(lengths)),
        "phases": json.dumps(phases),
        "--out": old.value("RESULTS_DIR", "results"),
    }
    old.text = [old.value("DATA_DIR", "TEXT")]
    if "DATA_DIR" not in old.old:
        old.notes.append("Replace TEXT with your text: the old script has its data path built in.")
    old.notes += [
        f"Batches and rates were per device; these are global, for NUM_GPUS={gpus}. Every local GPU is used.",
        "Both phases run in this one command, and the heads and the optimizer's state carry over.",
    ]


_XLM_OPTIMIZER = {
    "lr": "--lr",
    "warmup_updates": "--warmup",
    **{key: f"optimizer.{key}" for key in ("beta1", "beta2", "eps", "weight_decay")},
}


def xlm(old: Translation) -> None:
    """Translate XLM's train.py, which counts its batch size and epoch size per process."""
    if old.is_on("eval_only"):
        old.evaluate_only("", [])
        return
    processes = old.launcher.processes or 1
    batch = old.set_batch_size(old.number("batch_size") * old.number("accumulate_gradients"), processes)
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
    if old.value("stopping_criterion"):
        _, _, epochs_without_gain = old.value("stopping_criterion").rpartition(",")
        if epochs_without_gain.isdecimal():
            old.options["patience"] = str(int(epochs_without_gain) + 1)
        else:
            message = f"stopping_criterion is {old.value('stopping_criterion')!r}, which ends in no number of epochs."
            raise InputError("bad-setting", message, "Write it as XLM does, such as _valid_mlm_ppl,25.")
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
    old.notes.append(
        f"A new tokenizer is trained. To keep XLM's, add --tokenizer {in_data('codes')} (with `vocab` beside it)."
    )


def _xlm_optimizer(old: Translation) -> None:
    """Translate XLM's `--optimizer name,key=value,...` into optimizer and schedule settings."""
    name, *parts = old.value("optimizer").split(",")
    shapes = {"adam": "constant", "adam_inverse_sqrt": "inverse-sqrt", "adam_cosine": "polynomial"}
    if name not in shapes:
        raise InputError("bad-setting", f"--optimizer {name} has no counterpart.", "Use adam_inverse_sqrt,lr=0.0001.")
    old.options |= {"schedule.shape": shapes[name], "--warmup": "0" if name == "adam" else "4000"}
    for part in parts:
        key, _, value = part.partition("=")
        if key in _XLM_OPTIMIZER:
            old.options[_XLM_OPTIMIZER[key]] = value
        else:
            old.notes.append(f"--optimizer's {key} has no counterpart, and was not translated.")
    if name == "adam_cosine":
        old.notes.append("--optimizer adam_cosine: the rate decays linearly instead.")
    if old.options["--warmup"] == "0":
        old.notes.append(NO_WARMUP)


def sentibert(old: Translation) -> None:
    owner = "google-bert/" if old.value("bert_model").startswith("bert-") else ""
    old.text = [old.value("pregenerated_data", "TREES")]
    old.options["--from"] = owner + old.value("bert_model")
    old.notes += [
        f"--pregenerated_data: {old.text[0]} should now hold the bracketed trees, such as SST's train.txt.",
        "To mask opinion words more often, add --set objective.lexicon=SentiWordNet_3.0.0.txt.",
    ]


def create_data(old: Translation) -> None:
    """Translate a script that writes TFRecords into `prepare`."""
    old.set_text(_inputs(old))
    if output := old.value("output_file"):
        old.options["--out"] = posixpath.splitext(output.split(",")[0])[0] + "-corpus"
    if model := old.value("spm_model_file"):
        old.options["--tokenizer"] = model


def create_datasets(old: Translation) -> None:
    """Translate NVIDIA's script that downloads Wikipedia and BooksCorpus, and writes them in shards."""
    old.text = ["TEXT"]
    old.notes.append(
        "`maskwright prepare TEXT` replaces this script, but downloads nothing. Replace TEXT with your text, such as "
        "WikiExtractor's output. One corpus serves both phases."
    )
