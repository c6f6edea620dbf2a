"""What other trainers call their figures, and how to tell the trainers apart."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

Kind = Literal[
    "step", "max_steps", "epoch", "runtime", "lr", "grad_norm", "skips", "loss_scale", "loss", "score", "other"
]


class Figure(NamedTuple):
    """A named number in a log. Of several of one kind, the lowest `rank` is preferred."""

    kind: Kind
    name: str = ""
    rank: int = 0
    is_validation: bool = False
    is_training: bool = False
    is_perplexity: bool = False
    is_masked_lm: bool = False
    is_accuracy: bool = False
    # What guessing scores, if that does not depend on the data.
    chance: float | None = None

    def above_chance(self, score: float) -> float:
        """Return a score as a share of the way from chance to 1. NaN, as from one answer to all, counts as 0."""
        chance = self.chance or 0
        return (score - chance) / (1 - chance) if score > chance else 0


class Trainer(NamedTuple):
    """A trainer, known by a pattern that only its logs match."""

    name: str
    signature: str
    # The flags that give it a warm-up.
    warmup: str = "a warm-up of some thousand steps"
    counts_bits: bool = False
    counts_percent: bool = False


_XLM_WARMUP = "--optimizer adam_inverse_sqrt,lr=0.0001,warmup_updates=30000"
_TRAINERS = (
    Trainer("XLM", r"sent/s|valid_[\w-]{0,20}lm_ppl|SLURM job: ", _XLM_WARMUP, counts_percent=True),
    Trainer(
        "fairseq",
        r"num_updates|fairseq_cli|fairseq\.tasks|(?:\b|_)wpb\b|valid on .valid",
        "--lr-scheduler polynomial_decay --warmup-updates 10000",
        counts_bits=True,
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
        "--warmup_steps 2000",
    ),
    Trainer("Lightning", r"v_num|_loss_(?:step|epoch)|GPU available: |[Ll]ightning"),
    Trainer("an unknown trainer", ""),
)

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
# A score's name may begin with that of a data set, a class or a kind of mean. Higher is better for all of these.
_PREFIX = rf"(?:(?!(?:{_DISQUALIFYING})_)[a-z0-9]+_)"
_SUFFIX = r"(?:@\d+|_(?:score|micro|macro|weighted|cosine|corr|correlation|corrcoef|at|\d+))*"
_F_SCORE = rf"(?:f1|f[1_]?(?:score|measure|beta)){_SUFFIX}"
# Names in lower case, with "_" between words and without the words above. Within a kind, the best comes first.
_NAMES = {
    r"num_updates": Figure("step"),
    r"global_steps?|time_batch": Figure("step"),
    r"(?:cur_|current_)?(?:step|iteration|iter|update)": Figure("step"),
    r"batch|steps|updates": Figure("step"),
    r"(?:bar|batch)_of\d+": Figure("step"),
    r"max_steps": Figure("max_steps"),
    r"(?:time_)?epoch": Figure("epoch"),
    r"learning_rate|lr|lr_(?!decay|shrink|scale|warmup|end|patience|power)\w+": Figure("lr"),
    r"grad(?:ient)?_norm(?:_total)?|gnorm|l2_norm_grad_global|grad_2_0_norm_total": Figure("grad_norm"),
    r"of_skipped_iterations": Figure("skips"),
    r"loss_scale(?:_to)?|loss_scaler": Figure("loss_scale"),
    r"runtime": Figure("runtime"),
    rf"{_PAIR}_(?:(?:mean_)?loss|acc|accuracy)|loss_ppl|grad(?:ient)?_acc": Figure("other"),
    _F_SCORE: Figure("score"),
    **{
        f"{_PREFIX}*(?:{name}){_SUFFIX}": Figure("score", chance=0)
        for name in ("matthews|mcc|kappa|qwk", "spearmanr?", "pearsonr?", "r2")
    },
    f"{_PREFIX}*(?:(?<!pr_)auc(?:_roc)?|auroc){_SUFFIX}": Figure("score", chance=0.5),
    f"{_PREFIX}+(?:{_F_SCORE}|f)": Figure("score"),
    **{
        f"{_PREFIX}*(?:{name}){_SUFFIX}": Figure("score")
        for name in ("ndcg", "mrr", r"map@\d+|pr_auc|auprc|average_precision", "exact_match")
    },
    f"{_PREFIX}*{_MASKED_LM}_?acc(?:uracy)?": Figure("score", is_accuracy=True),
    r"(?:token)?acc(?:uracy)?": Figure("score", is_accuracy=True),
    f"{_PREFIX}+acc(?:uracy)?{_SUFFIX}": Figure("score", is_accuracy=True),
    f"{_PREFIX}*recall(?:_(?:score|micro|macro|weighted))?": Figure("score"),
    r"score": Figure("score"),
    _MASKED_LM_LOSS: Figure("loss", is_masked_lm=True),
    r"languagecrossentropy|clm(?:_[a-z]{2,3})?": Figure("loss"),
    r"(?:step_|batch_|total_|reduced_)?loss(?:_step|_total)?": Figure("loss"),
    r"(?:avg|average|mean|running|epoch|nll)_loss(?:_step)?|loss_(?:avg|epoch)": Figure("loss"),
    r"(?:[a-z]{2,3}_){0,2}[mc]lm_ppl": Figure("loss", is_masked_lm=True, is_perplexity=True),
    r"ppl|(?:language)?perplexity": Figure("loss", is_perplexity=True),
}


def trainer_of(text: str) -> Trainer:
    """Return the first trainer whose signature the text has."""
    return next(trainer for trainer in _TRAINERS if re.search(trainer.signature, text))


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
    part = Figure("loss", heading, 2 * len(_NAMES)) if heading.lower().startswith("loss") else None
    return figure(_COLUMNS.get(heading, heading)) or part


def _look_up(name: str, section: str) -> Figure | None:
    parts = re.split(r"[ _/.-]", f"{section} {name}".lower())
    plain = "_".join(part for part in parts if part not in SPLIT_WORDS | _FILLER_WORDS)
    is_training = not _TRAINING_WORDS.isdisjoint(parts)
    is_validation = not _VALIDATION_WORDS.isdisjoint(parts)
    # Beside a plain `loss`, a `train_loss` is the mean over an epoch.
    is_second_best = (is_training and "inner" not in parts) or "test" in parts
    for row, (pattern, meaning) in enumerate(_NAMES.items()):
        if re.fullmatch(pattern, plain):
            rank = 2 * row + is_second_best
            return meaning._replace(name=name, rank=rank, is_validation=is_validation, is_training=is_training)
    return None
