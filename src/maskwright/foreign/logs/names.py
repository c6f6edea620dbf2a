"""What other trainers call their figures, and how to tell the trainers apart."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

Kind = Literal[
    "step", "max_steps", "epoch", "runtime", "lr", "grad_norm", "skips", "loss_scale", "loss", "score", "other"
]


class Figure(NamedTuple):
    """A named number in a log. Of several of one kind, the lowest `rank` is preferred."""

    name: str
    kind: Kind
    rank: int
    is_validation: bool
    is_training: bool
    is_perplexity: bool
    is_masked_lm: bool
    is_accuracy: bool
    # What guessing scores, if that does not depend on the data.
    chance: float | None


class Trainer(NamedTuple):
    """A trainer, known by a pattern that only its logs match."""

    name: str
    signature: str
    # The flags that give it a warm-up.
    warmup: str = "a warm-up of some thousand steps"
    counts_bits: bool = False
    counts_percent: bool = False


TRAINERS = (
    Trainer(
        "XLM",
        r"sent/s|valid_[\w-]{0,20}lm_ppl|SLURM job: ",
        warmup="--optimizer adam_inverse_sqrt,lr=0.0001,warmup_updates=30000",
        counts_percent=True,
    ),
    Trainer(
        "fairseq",
        r"num_updates|fairseq_cli|fairseq\.tasks|(?:\b|_)wpb\b|valid on .valid",
        counts_bits=True,
        warmup="--lr-scheduler polynomial_decay --warmup-updates 10000",
    ),
    Trainer(
        "Megatron", r"consumed samples|lm loss|elapsed time per iteration|[Mm]egatron", "--lr-warmup-fraction 0.01"
    ),
    Trainer("Composer", r"loss/train/total|\[batch=\d|composer_version", "a scheduler with t_warmup: 0.06dur"),
    Trainer("NVIDIA's BERT", r"\bDLLL? ", "--warmup_proportion 0.1"),
    Trainer("ALBERT for TensorFlow 2", r"lm_example_loss|model_training_utils\.py", "--warmup_proportion 0.1"),
    Trainer("TensorFlow", r":tensorflow:|masked_lm_accuracy|global_step/sec", "--num_warmup_steps 10000"),
    Trainer(
        "the Transformers Trainer",
        r"log_history|\{'(?:eval_)?loss':|train_runtime|train/learning_rate|\[INFO\|trainer\.py|Training Loss\s",
        warmup="--warmup_steps 2000",
    ),
    Trainer("Lightning", r"v_num|_loss_(?:step|epoch)|GPU available: |[Ll]ightning"),
)
UNKNOWN_TRAINER = Trainer("an unknown trainer", "")

_VALIDATION_WORDS = {"eval", "evaluation", "evaluating", "val", "valid", "validation", "validating", "dev", "test"}
_TRAINING_WORDS = {"train", "training"}
SPLIT_WORDS = _VALIDATION_WORDS | _TRAINING_WORDS
_FILLER_WORDS = {"", "inner", "metrics", "trainer", "value", "overall"}
# After one of these words, a name means something else: "per iteration", "best loss".
_DISQUALIFYING = r"per|of|best|min|minimum|max|num|every|last|optimization|accumulation|warmup"
# spaCy's columns.
_COLUMNS = {"#": "step", "E": "epoch"}

_MASKED_LM = r"(?:mlm|lm|mask(?:ed)?_lm|masked|lm_example)"
_PAIR = r"(?:nsp|sop|next_sentence|sentence_order|sentence)"
_MASKED_LM_LOSS = rf"{_MASKED_LM}_loss(?:_step)?|loss_mlm|mlm(?:_(?!acc|ppl)[a-z]{{2,3}}){{0,2}}|masked_?crossentropy"
_MASKED_LM_PERPLEXITY = r"(?:[a-z]{2,3}_){0,2}[mc]lm_ppl"
_PERPLEXITY = r"ppl|(?:language)?perplexity"
# A score's name may begin with that of a data set, a class or a kind of mean. Higher is better for all of these.
_PREFIX = rf"(?:(?!(?:{_DISQUALIFYING})_)[a-z0-9]+_)"
_SUFFIX = r"(?:@\d+|_(?:score|micro|macro|weighted|cosine|corr|correlation|corrcoef|at|\d+))*"
_CHANCES = {
    **{f"{_PREFIX}*(?:{name}){_SUFFIX}": 0.0 for name in ("matthews|mcc|kappa|qwk", "spearmanr?", "pearsonr?", "r2")},
    f"{_PREFIX}*(?:(?<!pr_)auc(?:_roc)?|auroc){_SUFFIX}": 0.5,
}
_F_SCORE = rf"(?:f1|f[1_]?(?:score|measure|beta)){_SUFFIX}"
_OTHER_SCORES = ("ndcg", "mrr", r"map@\d+|pr_auc|auprc|average_precision", "exact_match")
_ACCURACIES = (
    rf"{_PREFIX}*{_MASKED_LM}_?acc(?:uracy)?",
    r"(?:token)?acc(?:uracy)?",
    rf"{_PREFIX}+acc(?:uracy)?{_SUFFIX}",
)
# Names in lower case, with "_" between words and without the words above. Within a kind, the best comes first.
_NAMES: tuple[tuple[Kind, str], ...] = (
    ("step", r"num_updates"),
    ("step", r"global_steps?|time_batch"),
    ("step", r"(?:cur_|current_)?(?:step|iteration|iter|update)"),
    ("step", r"batch|steps|updates"),
    ("step", r"(?:bar|batch)_of\d+"),
    ("max_steps", r"max_steps"),
    ("epoch", r"(?:time_)?epoch"),
    ("lr", r"learning_rate|lr|lr_(?!decay|shrink|scale|warmup|end|patience|power)\w+"),
    ("grad_norm", r"grad(?:ient)?_norm(?:_total)?|gnorm|l2_norm_grad_global|grad_2_0_norm_total"),
    ("skips", r"of_skipped_iterations"),
    ("loss_scale", r"loss_scale(?:_to)?|loss_scaler"),
    ("runtime", r"runtime"),
    ("other", rf"{_PAIR}_(?:(?:mean_)?loss|acc|accuracy)|loss_ppl|grad(?:ient)?_acc"),
    ("score", _F_SCORE),
    *(("score", pattern) for pattern in _CHANCES),
    ("score", rf"{_PREFIX}+(?:{_F_SCORE}|f)"),
    *(("score", rf"{_PREFIX}*(?:{name}){_SUFFIX}") for name in _OTHER_SCORES),
    *(("score", pattern) for pattern in _ACCURACIES),
    ("score", rf"{_PREFIX}*recall(?:_(?:score|micro|macro|weighted))?"),
    ("score", r"score"),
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
            return None if re.fullmatch(_DISQUALIFYING, before) else found
    return None


def column(heading: str) -> Figure | None:
    """Return the figure that a table's column holds. Failing a better loss, its parts serve, such as `LOSS NER`."""
    found = figure(_COLUMNS.get(heading, heading))
    if not found and heading.lower().startswith("loss") and (loss := figure("loss")):
        return loss._replace(name=heading, rank=2 * len(_NAMES))
    return found


def _look_up(name: str, section: str) -> Figure | None:
    parts = re.split(r"[ _/.-]", f"{section} {name}".lower())
    plain = "_".join(part for part in parts if part not in SPLIT_WORDS | _FILLER_WORDS)
    for row, (kind, pattern) in enumerate(_NAMES):
        if re.fullmatch(pattern, plain):
            is_training = not _TRAINING_WORDS.isdisjoint(parts)
            # Beside a plain `loss`, a `train_loss` is the mean over an epoch.
            is_second_best = (is_training and "inner" not in parts) or "test" in parts
            return Figure(
                name=name,
                kind=kind,
                rank=2 * row + is_second_best,
                is_validation=not _VALIDATION_WORDS.isdisjoint(parts),
                is_training=is_training,
                is_perplexity=pattern in (_MASKED_LM_PERPLEXITY, _PERPLEXITY),
                is_masked_lm=pattern in (_MASKED_LM_LOSS, _MASKED_LM_PERPLEXITY),
                is_accuracy=pattern in _ACCURACIES,
                chance=_CHANCES.get(pattern),
            )
    return None
