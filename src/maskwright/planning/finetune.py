"""Plans a fine-tuning run: its examples, its settings and its first weights."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maskwright.config import consistency
from maskwright.config.catalogue import as_typed
from maskwright.config.request import Request, as_request, make_settings, resolved
from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.readers.input_file import InputFile
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf.load import Pretrained, open_model, task_head
from maskwright.model.model import Model
from maskwright.objectives.registry import for_task
from maskwright.objectives.supervised import Supervised
from maskwright.objectives.windows import Windows
from maskwright.planning import key_sentence, starting_head
from maskwright.planning.corpora import require_case
from maskwright.planning.plan import RunPlan, inherited_settings, note_new_heads
from maskwright.planning.request import RunRequest
from maskwright.runtime.context import RunContext
from maskwright.storage.checkpoint_format import Checkpoint
from maskwright.tasks import registry
from maskwright.tasks.base import Task
from maskwright.tasks.examples import Examples, encode, inspect_file, read_both
from maskwright.telemetry.log import Log
from maskwright.training import memory
from maskwright.training.objective import Objective

DEFAULTS: Request = {
    # BERT's fine-tuning settings (Devlin et al., 2019), with Transformers' epsilon.
    "batch_size": 32,
    "model.dropout": 0.1,
    "optimizer.beta2": 0.999,
    "optimizer.eps": 1e-8,
    "schedule.warmup_share": 0.1,
    # Dropout on attention rules out the fused kernel on a CPU, which long texts need.
    "model.attention_dropout": 0.0,
    "calibrate": True,
    "keep_best": True,
    "sampling": 2,
    "fast.packed_examples": True,
    "optimizer.lazy_words": True,
}
_BERT_BASE_LR = 3e-5
_LR_WIDTH_POWER = 1.25
_MOST_EPOCHS = 20
_LEAST_BATCH = 8
# Fewer may lack capitals by chance. A guess.
_LEAST_LOWERED_TEXTS = 200
# Without a fitted head: BERT's three epochs, or for a small set enough for this many steps. A guess.
_LEAST_EPOCHS = 3
_LEAST_STEPS = 600
# With one: the rows to train on are this factor, times the root of their number, times the head's loss. That and the
# rules below were chosen on splits of training files, as benchmarks/README.md describes.
_ROWS_PER_NAT = 180
_HIGHEST_LOSS = 1.5
_MOST_LR_SCALE = 1 + _HIGHEST_LOSS
# A head that takes this share off the loss of guessing gives the encoder a sure direction.
_SURE_GAIN = 0.25
# A smaller encoder knows less and costs less, so it trains for longer. A narrower one has to change its embeddings.
_USUAL_WIDTH = 384
_USUAL_DEPTH = 6
_LEAST_SIZE = 128
# A root mean square. The weights of published BERT, RoBERTa and ALBERT models lie at or below it.
_USUAL_WEIGHT = 0.08
_MOST_FOR_LARGE_WEIGHTS = 10
_MOST_FOR_LARGE_WORDS = 4


def new_plan(request: RunRequest, context: RunContext) -> RunPlan:
    log = context.log
    given = request.given
    source = open_model(given["from"], log, context.world)
    train_file = inspect_file(request.settings, "train", log)
    reading = _settings_for_reading(request, train_file, source, log)
    consistency.check(reading)
    items = read_both(train_file, reading, context)
    of_labels = registry.task_class(reading.task).settings_from(items.train)
    reading = make_settings(as_request(reading), {key: of_labels[key] for key in of_labels.keys() - given.keys()})
    examples = encode(items, reading, _vocabulary(source, items.train, reading, log), context)
    task = examples.task
    kind = for_task(reading.task)
    choices = {key: rate for key, rate in default_rates(reading, source, task).items() if not given.get(key)}
    if "seq_len" not in given and not (reading.embeds and source.task == "embed"):
        choices["seq_len"] = fitting_length(examples)
    if "batch_size" not in given and task.tokens_per_batch:
        rows = 2 ** round(math.log2(task.tokens_per_batch / examples.train.lengths.mean()))
        choices["batch_size"] = min(DEFAULTS["batch_size"], max(_LEAST_BATCH, rows))
    settings = resolved(reading, choices)

    began = time.monotonic()
    start = None
    if settings.fit_head and task.has_linear_head and issubclass(kind, Supervised):
        memory.require_fit(kind, settings, context.device, shards=context.world.size)

        def fitted(these: Examples, on: str = "the frozen encoder") -> starting_head.Start:
            return starting_head.choose(source, kind(these, settings, context), given, context, on)

        start = fitted(examples := examples.under(settings))
        if examples.train.is_averaged and "key_sentence" not in given:
            whole_loss = start.loss / max(1, start.share_of_guessing)
            if key := key_sentence.choose(examples, whole_loss, lambda these, on: fitted(these, on).loss):
                log.note(
                    f"A long text's {key} sentence says most, so it counts as much as all the rest (key_sentence)."
                )
                choices["key_sentence"] = key
                start = fitted(examples := examples.encoded_under(resolved(reading, choices), context.advance))
        choices["model.mean_pooling"] = start.mean_pooling
        if not (start.bears_dropout or "model.dropout" in given):
            choices["model.dropout"] = 0.0
        if not reading.lr:
            least = min(_MOST_LR_SCALE * choices["lr"], task.least_lr)
            choices["lr"] = max(least, choices["lr"] * _lr_scale_for_head(start))
        log.note(_describe(start, task))
    if not reading.lr:
        choices["lr"] = float(f"{choices['lr']:.1g}")
    if not reading.has_budget:
        choices["epochs"] = _default_epochs(settings, examples, start)
    settings = resolved(reading, choices)
    plan = _plan(examples.under(settings), settings, context)
    init = partial(_init_weights, source, settings, start, log)
    return replace(plan, init_weights=init, provenance=source.provenance, seconds_spent=time.monotonic() - began)


def outline(
    request: RunRequest, checkpoint: Checkpoint | None, stored: ResolvedSettings | None, context: RunContext
) -> Objective:
    """Return what a run would train on, without fitting a head. The default epochs follow that, and may differ."""
    if checkpoint and stored:
        return resumed_plan(stored, checkpoint, context).objective
    return new_plan(replace(request, given=request.given | {"fit_head": False}), context).objective


def resumed_plan(settings: ResolvedSettings, checkpoint: Checkpoint, context: RunContext) -> RunPlan:
    stored = checkpoint.metadata
    items = read_both(inspect_file(settings, "train", context.log), settings, context, stored.held_out, stored.labels)
    plan = _plan(encode(items, settings, checkpoint.vocabulary(), context), settings, context)
    return replace(plan, longest_input=stored.longest_input)


def _plan(examples: Examples, settings: ResolvedSettings, context: RunContext) -> RunPlan:
    task, train, valid, *_ = examples
    objective: Objective = for_task(settings.task)(examples, settings, context)
    if train.is_averaged and isinstance(objective, Supervised):
        objective = Windows(objective)
        train.items.clear()  # they were kept for `key_sentence`
    audit = {
        "examples": len(train.row_counts),
        "validation_examples": len(valid.row_counts),
        "baseline": objective.chance_loss,
        "refits_head": objective.refits_head,
    }
    # Unless texts were cut or continued to fit, `seq_len` was only what these needed, and no bound for new ones.
    all_fit = task.has_linear_head and train.all_fit and valid.all_fit
    return RunPlan(
        settings,
        objective,
        task.vocabulary,
        audit | examples.fingerprints(),
        references=examples.references,
        held_out=examples.held_out,
        longest_input=settings.model.max_positions if all_fit else None,
    )


def _settings_for_reading(request: RunRequest, train_file: InputFile, source: Pretrained, log: Log) -> Settings:
    """Return the settings with the task and the columns decided, and the longest rows. Say what was inferred."""
    given = request.given
    inferred = registry.infer_settings(train_file, request.settings)
    flags = [as_typed(key, value) for key, value in inferred.items() if value and key not in given]
    if flags:
        log.note(f"Inferred from the training file: {' '.join(flags)}")
    if inferred["task"] == "embed" and "task" not in given and source.task and task_head(source.task) == "sequence":
        message = (
            f"{source.name} is a classifier or a reranker, but {train_file.path} has pairs without labels, which would "
            "train an embedding model in its place."
        )
        fix = "Give each pair a label or a score, with some that do not match; or pass --task embed."
        raise InputError("bad-setting", message, fix)
    task_class = registry.task_class(inferred["task"])
    config = source.config
    # A head that is fitted on random features needs such large weights that training may collapse.
    builds_on_features = task_class.has_linear_head and not given.get("random_weights")
    defaults = DEFAULTS | {
        "seq_len": min(task_class.seq_len_range[1] or config.max_positions, config.max_positions),
        "fit_head": builds_on_features,
        "freeze_words": builds_on_features and config.width >= _USUAL_WIDTH,
    }
    defaults |= task_class.new_run_settings
    if inferred["task"] == "embed":
        defaults |= source.embedding_settings()
    settings = make_settings(inherited_settings(source, given), defaults, inferred, given)
    for language in (settings.language, settings.valid_language):
        settings.model.language_id(language)  # refuses one that the model lacks
    return settings


def _vocabulary(source: Pretrained, items: list[Any], settings: Settings, log: Log) -> Vocabulary:
    """Return the model's tokenizer, made to lower-case if the examples can teach nothing about capitals."""
    vocabulary = source.vocabulary
    if vocabulary.lowercases or settings.lowercase is False:
        require_case(settings, vocabulary, source.name)
        return vocabulary
    if not settings.lowercase:
        kind = registry.task_class(settings.task)
        texts = [text for item in items for text in kind.texts(item)] if kind.head == "sequence" else []
        if sum(map(str.islower, texts)) < _LEAST_LOWERED_TEXTS or any(text != text.lower() for text in texts):
            return vocabulary
        log.note("No training text has a capital, so the model will read all text in lower case (--no-lowercase).")
    return vocabulary.in_lower_case()


def fitting_length(examples: Examples) -> int:
    """Return the shortest length, in eights, at which the examples are encoded as they have been."""
    task = examples.task
    longest = max(examples.train.longest, examples.valid.longest, task.seq_len_range[0])
    is_split = any(len(data.rows) > len(data.row_counts) for data in (examples.train, examples.valid))
    if is_split and not task.settings.embeds:
        return task.settings.seq_len
    return min(task.settings.seq_len, 8 * math.ceil(longest / 8))


def _describe(start: starting_head.Start, task: Task) -> str:
    if not start.is_fitted:
        return "The model's own head is better than a newly fitted one, so it is kept."
    reads = "the mean of the states" if start.mean_pooling else "the first state"
    return f"The head is fitted on {reads if task.head == 'sequence' else 'each word'}, to a loss of {start.loss:.2f}."


def _size(settings: Settings) -> float:
    """Return the encoder's width, less for being shallow."""
    return max(_LEAST_SIZE, settings.model.width * math.sqrt(min(1, settings.model.depth / _USUAL_DEPTH)))


def _default_epochs(settings: ResolvedSettings, examples: Examples, start: starting_head.Start | None) -> int:
    """Return more epochs for fewer rows, and the more the fitted head leaves for the encoder to learn."""
    rows = len(examples.train.row_counts if settings.embeds else examples.train.rows)
    if not start:
        return min(_MOST_EPOCHS, max(_LEAST_EPOCHS, math.ceil(_LEAST_STEPS * settings.batch_size / rows)))
    # Where most targets are easy, as with tags, the loss is low, and its share of guessing's says more.
    left_to_learn = max(start.loss, start.share_of_guessing)
    smallness = max(1, _USUAL_WIDTH / _size(settings))
    epochs = _ROWS_PER_NAT * min(left_to_learn, _HIGHEST_LOSS) / math.sqrt(rows)
    return min(_MOST_EPOCHS, max(examples.task.least_epochs, round(smallness * max(1, epochs))))


def default_rates(settings: Settings, source: Pretrained, task: Task) -> Request:
    """Return the learning rate, and the word embeddings' multiple of it.

    Adam's steps do not grow with the weights, so large ones, as fast pretraining leaves, need a higher learning rate.
    Large embeddings need more still, since a rare word has few steps in which to move.
    """
    lr = _BERT_BASE_LR * (768 / min(settings.model.width, _size(settings))) ** _LR_WIDTH_POWER
    if settings.random_weights or source.config.traits.is_stock:
        return {"lr": lr}
    with torch.device("meta"):
        outline = Model(source.config, [task.head], len(task.labels))
    weights = source.read_weights(outline)
    words, blocks = (_root_mean_square(weights, f"encoder.{part}") / _USUAL_WEIGHT for part in ("words", "blocks"))
    return {
        "lr": lr * min(max(1, math.sqrt(words * blocks)), _MOST_FOR_LARGE_WEIGHTS),
        "optimizer.word_lr_ratio": round(min(max(1, words**2), _MOST_FOR_LARGE_WORDS)),
    }


def _lr_scale_for_head(start: starting_head.Start) -> float:
    """Return a factor from 1 to 2.5: larger steps where much is left to learn, unless the head has found nothing."""
    sureness = min(1, max(0, 1 - start.share_of_guessing) / _SURE_GAIN)
    return 1 + sureness * min(start.loss, _HIGHEST_LOSS)


def _root_mean_square(weights: dict[str, Tensor], prefix: str) -> float:
    matrices = [weight for name, weight in weights.items() if name.startswith(prefix) and weight.ndim == 2]
    squares = sum(float(matrix.norm()) ** 2 for matrix in matrices)
    return math.sqrt(squares / max(1, sum(matrix.numel() for matrix in matrices)))


def _init_weights(
    source: Pretrained, settings: ResolvedSettings, start: starting_head.Start | None, log: Log, model: Model
) -> None:
    if start:
        model.load_state_dict({name: start.weights[name] for name in model.state_dict()})
        start.weights.clear()  # the plan outlives this
    new = [] if start else starting_head.first_model(source, settings, model)
    if settings.random_weights:
        log.note("For comparison, this run starts from random weights.")
    else:
        note_new_heads(source, model, new, log)
