"""What other trainers call their figures, and how to tell the trainers apart."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

Kind = Literal[
    "step", "max_steps", "epoch", "runtime", "lr", "grad_norm", "loss_scale",
    "loss", "accuracy", "pair_accuracy", "other",
]  # fmt: skip


class Figure(NamedTuple):
    """A named number in a log. Of several of one kind, the lowest `rank` is preferred."""

    name: str
    kind: Kind
    rank: int
    is_validation: bool
    is_perplexity: bool
    is_masked_lm: bool


class Trainer(NamedTuple):
    """A trainer, known by a pattern that only its logs match."""

    name: str
    signature: str
    counts_bits: bool = False
    # The flags that give it a warm-up.
    warmup: str = "a warm-up of some thousand steps"
    # Why it may print no step for a long time.
    silence: str = "Many trainers print only every few hundred steps, or once an epoch"


TRAINERS = (
    Trainer(
        "XLM",
        r"sent/s|valid_[\w-]{0,20}lm_ppl|SLURM job: ",
        warmup="--optimizer adam_inverse_sqrt,lr=0.0001,warmup_updates=30000",
        silence="XLM prints nothing while it loads its data",
    ),
    Trainer(
        "fairseq",
        r"num_updates|fairseq_cli|fairseq\.tasks|(?:\b|_)wpb\b|valid on .valid",
        counts_bits=True,
        warmup="--lr-scheduler polynomial_decay --warmup-updates 10000",
        silence="fairseq prints only every --log-interval updates",
    ),
    Trainer(
        "Megatron",
        r"consumed samples|lm loss|elapsed time per iteration|[Mm]egatron",
        warmup="--lr-warmup-fraction 0.01",
        silence="Megatron prints only every --log-interval iterations",
    ),
    Trainer(
        "Composer",
        r"loss/train/total|\[batch=\d|composer_version",
        warmup="a scheduler with t_warmup: 0.06dur",
        silence="Composer prints only every console_log_interval",
    ),
    Trainer("NVIDIA's BERT", r"\bDLLL? ", warmup="--warmup_proportion 0.1"),
    Trainer(
        "ALBERT for TensorFlow 2",
        r"lm_example_loss|model_training_utils\.py|cross_device_ops\.py|Number of cores used",
        warmup="--warmup_proportion 0.1",
        silence="This trainer prints only once an epoch",
    ),
    Trainer(
        "TensorFlow's BERT or ALBERT",
        r":tensorflow:|masked_lm_accuracy|global_step/sec",
        warmup="--num_warmup_steps 10000",
        silence="This trainer prints a loss only every --iterations_per_loop steps, or when it evaluates",
    ),
    Trainer(
        "the Transformers Trainer",
        r"log_history|\{'(?:eval_)?loss':|train_runtime|train/learning_rate|\[INFO\|trainer\.py|Training Loss\s",
        warmup="--warmup_steps 2000",
        silence="The Trainer prints a loss only every --logging_steps, by default 500",
    ),
    Trainer("Lightning", r"v_num|_loss_(?:step|epoch)|GPU available: |[Ll]ightning"),
)
UNKNOWN_TRAINER = Trainer("an unknown trainer", "")

_VALIDATION_WORDS = {"eval", "evaluation", "val", "valid", "validation", "dev"}
_TRAINING_WORDS = {"train", "training"}
_FILLER_WORDS = {"", "inner", "metrics", "trainer", "value"}
# After one of these words, a name means something else: "per iteration", "best loss".
_DISQUALIFYING_WORDS = {
    "per",
    "of",
    "best",
    "min",
    "minimum",
    "max",
    "num",
    "test",
    "every",
    "last",
    "optimization",
    "accumulation",
    "warmup",
}

_MASKED_LM = r"(?:mlm|lm|mask(?:ed)?_lm|masked|lm_example)"
_PAIR = r"(?:nsp|sop|next_sentence|sentence_order|sentence)"
_MASKED_LM_LOSS = rf"{_MASKED_LM}_loss(?:_step)?|loss_mlm|mlm(?:_(?!acc|ppl)[a-z]{{2,3}}){{0,2}}|masked_?crossentropy"
_MASKED_LM_PERPLEXITY = r"(?:[a-z]{2,3}_){0,2}[mc]lm_ppl"
_PERPLEXITY = r"ppl|(?:language)?perplexity"
# Names in lower case, with "_" between words and without the words above. Within a kind, the best comes first.
_NAMES: tuple[tuple[Kind, str], ...] = (
    ("step", r"num_updates"),
    ("step", r"global_steps?|time_batch"),
    ("step", r"(?:cur_|current_)?(?:step|iteration|iter|update)"),
    ("step", r"batch|steps|updates"),
    ("step", r"bar_of\d+"),
    ("max_steps", r"max_steps"),
    ("epoch", r"(?:time_)?epoch"),
    ("lr", r"learning_rate|lr|lr_(?!decay|shrink|scale|warmup|end|patience|power)\w+"),
    ("grad_norm", r"grad(?:ient)?_norm(?:_total)?|gnorm|l2_norm_grad_global|grad_2_0_norm_total"),
    ("loss_scale", r"loss_scale(?:_to)?|loss_scaler"),
    ("runtime", r"runtime"),
    ("pair_accuracy", rf"{_PAIR}_acc(?:uracy)?"),
    ("other", rf"{_PAIR}_(?:mean_)?loss|loss_ppl"),
    ("accuracy", rf"(?:[a-z]{{2,3}}_){{0,2}}{_MASKED_LM}_?acc(?:uracy)?"),
    ("accuracy", r"(?:token)?acc(?:uracy)?"),
    ("loss", _MASKED_LM_LOSS),
    ("loss", r"languagecrossentropy|clm(?:_[a-z]{2,3})?"),
    ("loss", r"(?:step_|batch_|total_|reduced_)?loss(?:_step|_total)?"),
    ("loss", r"(?:avg|average|mean|running|epoch|nll)_loss(?:_step)?|loss_(?:avg|epoch)"),
    ("loss", _MASKED_LM_PERPLEXITY),
    ("loss", _PERPLEXITY),
)


def trainer_of(text: str) -> Trainer:
    """Return the first trainer whose signature the text has."""
    return next((trainer for trainer in TRAINERS if re.search(trainer.signature, text)), UNKNOWN_TRAINER)


@lru_cache(4096)
def figure(label: str, section: str = "") -> Figure | None:
    """Return the figure that the words before a number name, or None if they name none that matters.

    The first words may belong to something else, such as a log level. `section` is the heading that they stand under.
    """
    words = label.split()
    for start in range(len(words)):
        before = words[start - 1].lower() if start else ""
        if found := _look_up(" ".join(words[start:]), section):
            return None if before in _DISQUALIFYING_WORDS else found
    return None


def _look_up(name: str, section: str) -> Figure | None:
    parts = re.split(r"[ _/.-]", f"{section} {name}".lower())
    plain = "_".join(part for part in parts if part not in _VALIDATION_WORDS | _TRAINING_WORDS | _FILLER_WORDS)
    for row, (kind, pattern) in enumerate(_NAMES):
        if re.fullmatch(pattern, plain):
            # Beside a plain `loss`, a `train_loss` is the mean over an epoch.
            is_epoch_mean = not _TRAINING_WORDS.isdisjoint(parts) and "inner" not in parts
            return Figure(
                name=name,
                kind=kind,
                rank=2 * row + (1 if is_epoch_mean else 0),
                is_validation=not _VALIDATION_WORDS.isdisjoint(parts),
                is_perplexity=pattern in (_MASKED_LM_PERPLEXITY, _PERPLEXITY),
                is_masked_lm=pattern in (_MASKED_LM_LOSS, _MASKED_LM_PERPLEXITY),
            )
    return None
