"""Plans a pretraining run: its corpus, its settings and its objective."""

from functools import partial
from typing import NamedTuple

from maskwright import recipes
from maskwright.config import consistency
from maskwright.config.fields import TOKENIZER_KINDS
from maskwright.config.request import Request, make_settings
from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.corpus import store
from maskwright.data.corpus.audit import overlap_finding
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling import streams
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf import stock
from maskwright.hf.load import Pretrained, open_model
from maskwright.model.init import init_weights
from maskwright.objectives import registry
from maskwright.planning import advice, auto, corpora, first_weights
from maskwright.planning.hardware import Hardware
from maskwright.planning.plan import RunPlan, inherited_settings
from maskwright.planning.request import RunRequest
from maskwright.runtime.context import RunContext
from maskwright.storage.checkpoint_format import Checkpoint, CheckpointMetadata, Provenance
from maskwright.telemetry.log import Log

# With --from and no recipe: plain masked LM, with the optimizer that most published models were trained with.
_PLAIN_CONTINUATION = {
    "objective.names": ["mlm"],
    "objective.mask_rate": 0.3,
    "optimizer.name": "adamw",
    "optimizer.base_lr": 2e-3,
}
_FOR_ALPHABETS = {
    # Which letters a sequence has says little, beside their order.
    "objective.pooled_weight": 0.0,
    # The small sizes' shortcuts in Muon cost tasks on molecules about two points.
    "optimizer.muon_transform": False,
    "optimizer.muon_steps": 5,
}
# A few exact steps fit the model to the loss that it is scored on. Short runs gained nothing from seven times as many.
_EXACT_SHARE = 0.01


class _Start(NamedTuple):
    """What is decided before the text is read."""

    source: Pretrained | None
    recipe: recipes.Recipe
    known: Request
    reading: Settings
    # None if one is to be trained.
    vocabulary: Vocabulary | None


def _start(request: RunRequest, context: RunContext) -> _Start:
    given = request.given
    if "text" not in given:
        raise InputError("missing-input", "No text was named.", "Name a text file, a folder, a glob or a manifest.")
    source = open_model(given["from"], context.log, context.world) if "from" in given else None
    architecture = source.config if source else request.settings.model
    recipe = recipes.load(given.get("recipe", architecture.traits.recipe))
    known = _known_before_reading(given, source)
    if source and make_settings(recipe.defaults, given).embeds:
        known["seq_len"] = min(recipe.defaults.get("seq_len", 128), source.config.max_positions)
        known |= source.embedding_settings()
    elif source and source.unsupported_module:
        context.log.note(f"{source.name} has {source.unsupported_module}, which is not kept: only its encoder is.")
    elif source:
        known |= source.embedding

    reading = make_settings(recipe.defaults, known, given)
    if reading.embeds:
        consistency.check(reading)
    kept_vocabulary = source.vocabulary if source and reading.tokenizer not in TOKENIZER_KINDS else None
    corpora.refuse_idle_options(reading, kept_vocabulary)
    vocabulary = _existing_vocabulary(reading, source, context.log)
    if vocabulary:
        _require_embedding_rows(reading, vocabulary)
    return _Start(source, recipe, known, reading, vocabulary)


def outline(request: RunRequest, hardware: Hardware, context: RunContext) -> ResolvedSettings:
    """Return the settings that a new run would probably choose on this hardware, without preparing its text."""
    source, recipe, known, reading, vocabulary = _start(request, context)
    size = corpora.estimated_size(reading)
    own_rows = source.config.vocab_size if source and vocabulary else 0
    known["model.vocab_size"] = max(own_rows, vocabulary.size if vocabulary else size.vocab_size)
    return auto.resolve(
        recipe, known, request.given, auto.Resources(size.tokens, hardware.device, hardware.flops, hardware.processes)
    )


def new_plan(request: RunRequest, context: RunContext) -> RunPlan:
    given = request.given
    source, recipe, known, reading, vocabulary = _start(request, context)
    kept_vocabulary = source and vocabulary
    may_choose = reading.tokenizer in TOKENIZER_KINDS and not given.get("tokenizer")
    corpus = corpora.obtain(reading, vocabulary, request.out / "corpus", context, replaces=True, may_choose=may_choose)
    if may_choose:
        known["tokenizer"] = corpus.index["options"]["tokenizer"]

    if source and kept_vocabulary:
        known["model.vocab_size"] = max(source.config.vocab_size, corpus.vocabulary.size)
    else:
        _require_embedding_rows(reading, corpus.vocabulary)
        known["model.vocab_size"] = corpus.vocabulary.size
    if corpus.vocabulary.is_alphabet:
        known |= _FOR_ALPHABETS
    if not source:
        known["model.languages"] = _languages(corpus) if reading.model.traits.languages else []
    elif source.config.stock_config and not kept_vocabulary:
        known["model.stock_config"] = stock.with_special_ids(source.config.stock_config, corpus.vocabulary.ids)
    resources = auto.Resources(corpus.num_tokens, context.device, context.device.matmul_rate, context.replicas.size)
    settings = context.world.broadcast_object(auto.resolve(recipe, known, given, resources))
    _require_enough_text(corpus, settings)
    learned_length = None
    if source and settings.model.max_positions > source.config.max_positions:
        learned_length = source.config.max_positions
        context.log.note(f"The context grows from {learned_length:,} tokens to {settings.model.max_positions:,}.")
    if "seq_len" in given or "phases" in given:
        corpora.warn_of_short_documents(corpus, settings, learned_length, context.log)
    if not settings.embeds:
        streams.check_layout(corpus.train, corpus.index["audit"]["documents"], settings)
    if note := advice.on_starting_point(settings, corpus, source, resources):
        context.log.note(note)
    if leak := overlap_finding(corpus, context.advance):
        context.log.emit(leak)
    objective = registry.for_pretraining(settings)(corpus, settings, context)
    init = partial(first_weights.initialise, settings, corpus, source, context)
    provenance = source.provenance if source else Provenance()
    # Counting for the embeddings takes a while, and tells a dry run nothing.
    first = init_weights if request.dry_run and not source else init
    return RunPlan(settings, objective, corpus.vocabulary, corpus.index["audit"], first, provenance)


def resumed_plan(
    request: RunRequest, settings: ResolvedSettings, checkpoint: Checkpoint, context: RunContext
) -> RunPlan:
    own = request.out / "corpus"
    has_own = all(context.world.all_gather_object(store.is_corpus(own)))
    if "text" not in request.given and has_own and not corpora.prepared_folder(settings.text):
        corpus = store.open_corpus(own)
    else:
        stored = checkpoint.vocabulary()
        named = None if settings.tokenizer in TOKENIZER_KINDS else stored
        corpus = corpora.obtain(settings, named, own, context, replaces=False, resumed_with=stored)
    objective = registry.for_pretraining(settings)(corpus, settings, context)
    return RunPlan(settings, objective, corpus.vocabulary, corpus.index["audit"])


def _known_before_reading(given: Request, source: Pretrained | None) -> Request:
    """Return the settings that the starting model or a prepared corpus decides, in place of the recipe's."""
    known: Request = {"fast.exact_share": _EXACT_SHARE}
    if source:
        known = inherited_settings(source, given)
        if source.config.traits.is_stock:
            known["model.separate_documents"] = True
        else:
            known["model.max_positions"] = max(source.config.max_positions, make_settings(given).longest_row)
        known["keep_best"] = True
        known["objective.repeat_weight"] = 0.0  # a new head would only disturb a trained first layer
        # It would pull at a published model, but one of our runs would lose without it what it gave.
        known["objective.pooled_weight"] = 0.0
        if isinstance(source.origin, CheckpointMetadata) and "recipe" not in given:
            known["objective.pooled_weight"] = source.origin.settings.objective.pooled_weight
        if "recipe" not in given:
            known |= _PLAIN_CONTINUATION
    if source or corpora.prepared_folder(given["text"]):
        known["tokenizer"] = None
    elif given.get("tokenizer", "bpe") in TOKENIZER_KINDS:
        known["vocab_size"] = given.get("model.vocab_size")
    return known


def _existing_vocabulary(settings: Settings, source: Pretrained | None, log: Log) -> Vocabulary | None:
    """Return the starting model's tokenizer or the one that was named; None if one is to be trained."""
    named = corpora.given_vocabulary(settings, log)
    if not source or settings.tokenizer in TOKENIZER_KINDS:
        return named
    if settings.tokenizer and not (named and named.pieces == source.vocabulary.pieces):
        message = f"--tokenizer {settings.tokenizer} is not the tokenizer that {source.name} was trained with."
        fix = f"Drop --tokenizer to use its own; or give it a new one with --tokenizer {'|'.join(TOKENIZER_KINDS)}."
        raise InputError("tokenizer-mismatch", message, fix)
    return source.vocabulary


def _languages(corpus: Corpus) -> list[str]:
    groups = [part.group for part in corpus.train]
    return sorted({name for group in groups for name in (group.language, group.aligned_language) if name})


def _require_embedding_rows(settings: Settings, vocabulary: Vocabulary) -> None:
    rows = settings.model.vocab_size
    if rows and rows < vocabulary.size:
        raise InputError(
            "tokenizer-mismatch",
            f"The tokenizer has {vocabulary.size:,} pieces, but the model has rows for only {rows:,} "
            "(model.vocab_size).",
            "Use the model's own tokenizer, or raise model.vocab_size.",
        )


def _require_enough_text(corpus: Corpus, settings: Settings) -> None:
    if corpus.num_tokens < 2 * settings.longest_row:
        message = f"{settings.text[0]} gives {corpus.num_tokens} tokens, not even two rows of {settings.longest_row}."
        raise InputError("too-small", message, "Give at least a few pages; a useful model takes megabytes.")
    if not (corpus.valid if settings.embeds else streams.streams(corpus.valid, settings, in_pairs=False)):
        message = f"{settings.valid or settings.text[0]} leaves no text to hold out: it is too short, or all the same."
        raise InputError("too-small", message, "Give more varied text, or validation text with --valid.")
    unknown = {part.group.language for part in corpus.train} - {None, *settings.model.languages}
    if len(settings.model.languages) > 1 and unknown:
        message = f"The model has no embedding for the language {min(map(str, unknown))}."
        raise InputError("bad-setting", message, f"Use its languages: {', '.join(settings.model.languages)}.")
