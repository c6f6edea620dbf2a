"""Setting up a pretraining run: its corpus, its settings, its task and its first weights."""

from functools import partial

from maskwright import recipes
from maskwright.config.request import Request, make_settings
from maskwright.config.schema import Settings
from maskwright.data.corpus import store
from maskwright.data.corpus.audit import log_frequencies
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling import streams
from maskwright.data.tokenizer import train as tokenizer_train
from maskwright.errors import InputError
from maskwright.hf import load as hf_load
from maskwright.hf.load import Pretrained
from maskwright.model import init
from maskwright.model.model import Model
from maskwright.planning import auto, corpora, pretrained
from maskwright.planning.plan import RunPlan, RunRequest
from maskwright.tasks.pretrain import language_model, sentibert
from maskwright.telemetry.log import Log
from maskwright.training.checkpoint_format import Checkpoint
from maskwright.training.task import RunContext


def set_up(job: RunRequest, resumed: tuple[Settings, Checkpoint] | None, context: RunContext) -> RunPlan:
    source = None
    if resumed:
        settings, corpus = resumed[0], _corpus_again(job, *resumed, context)
    else:
        source = hf_load.open_model(job.request["from"], context.log) if "from" in job.request else None
        settings, corpus = _begin(job, source, context)
    first_weights = partial(_initialise, settings, corpus, source, context.log)
    if "phrases" in settings.objective.names:
        task = sentibert.SentiBertTask(corpus, settings, context)
        return RunPlan(
            settings,
            task,
            corpus.vocabulary,
            ["words", "phrases"],
            corpus.index["audit"],
            first_weights,
            task.problem.labels,
        )
    word_task = language_model.LanguageModelTask(corpus, settings)
    return RunPlan(settings, word_task, corpus.vocabulary, word_task.heads, corpus.index["audit"], first_weights)


def _corpus_again(job: RunRequest, settings: Settings, saved: Checkpoint, context: RunContext) -> Corpus:
    own = job.out / "corpus"
    if "text" not in job.request and store.is_corpus(own) and not corpora.prepared_folder(settings.text):
        return store.open_corpus(own)
    vocabulary = None if settings.tokenizer in tokenizer_train.KINDS else saved.vocabulary()
    return corpora.obtain(settings, vocabulary, own, context.log, context.world, replaces=False)


def _begin(job: RunRequest, source: Pretrained | None, context: RunContext) -> tuple[Settings, Corpus]:
    request = job.request
    family = source.shape.family if source else request.get("model.family", "modernbert")
    recipe = recipes.load(request["recipe"]) if "recipe" in request else recipes.for_family(family)
    known = _from_model(source, request) if source else {}
    if source or corpora.prepared_folder(request["text"]):
        known["tokenizer"] = None
    elif request.get("tokenizer", "bpe") in tokenizer_train.KINDS:
        known["vocab_size"] = request.get("model.vocab_size")
    reading = make_settings(recipe.defaults, known, request)
    vocabulary = corpora.given_vocabulary(reading, context.log)
    if source:
        if reading.tokenizer and not (vocabulary and vocabulary.pieces == source.vocabulary.pieces):
            message = f"--tokenizer {reading.tokenizer} is not the tokenizer that {source.name} was trained with."
            raise InputError("tokenizer-mismatch", message, "Drop --tokenizer: the model's own is used.")
        vocabulary = source.vocabulary
    if vocabulary:
        _require_rows(reading, vocabulary.size)
    corpus = corpora.obtain(reading, vocabulary, job.out / "corpus", context.log, context.world, replaces=True)
    _require_rows(reading, corpus.vocabulary.size)

    if not source:
        known["model.vocab_size"] = corpus.vocabulary.size
        groups = [part.group for part in corpus.train]
        languages = sorted({name for group in groups for name in (group.language, group.aligned_language) if name})
        known["model.languages"] = languages if reading.model.family == "xlm" else []
    resources = auto.Resources(corpus.num_tokens, context.device, context.device.matmul_rate, context.world.size)
    settings = context.world.broadcast_object(auto.resolve(recipe, known, request, resources))
    _require_enough(corpus, settings)
    streams.check_layout(corpus.train, corpus.index["audit"]["documents"], settings)
    return settings, corpus


def _from_model(source: Pretrained, request: Request) -> Request:
    known = pretrained.inherited_settings(source, request) | {"fast.sampled_softmax": False}
    if "recipe" not in request:  # plain masked LM, with the optimizer that most published models were trained with
        known |= {"objective.names": ["mlm"], "optimizer.name": "adamw", "optimizer.base_lr": 2e-3}
    return known


def _require_rows(settings: Settings, pieces: int) -> None:
    if (rows := settings.model.vocab_size or pieces) < pieces:
        message = f"The tokenizer has {pieces:,} pieces, but the model has rows for only {rows:,} (model.vocab_size)."
        raise InputError("tokenizer-mismatch", message, "Use the model's own tokenizer, or raise model.vocab_size.")


def _require_enough(corpus: Corpus, settings: Settings) -> None:
    if corpus.num_tokens < 2 * settings.longest_row:
        message = f"{settings.text[0]} gives {corpus.num_tokens} tokens, not even two rows of {settings.longest_row}."
        raise InputError("too-small", message, "Give at least a few pages; a useful model takes megabytes.")
    if not streams.streams(corpus.valid, settings, in_pairs=False):
        message = f"{settings.valid or settings.text[0]} leaves no text to hold out: it is too short, or all the same."
        raise InputError("too-small", message, "Give more varied text, or held-out text with --valid.")
    unknown = {part.group.language for part in corpus.train} - {None, *settings.model.languages}
    if len(settings.model.languages) > 1 and unknown:
        message = f"The model has no embedding for the language {min(map(str, unknown))}."
        raise InputError("bad-setting", message, f"Use its languages: {', '.join(settings.model.languages)}.")


def _initialise(settings: Settings, corpus: Corpus, source: Pretrained | None, log: Log, model: Model) -> None:
    init.original(model)
    if source:
        pretrained.load(source, model, log)
        return
    if settings.fast.cooccurrence_init:
        init.from_cooccurrence(model, language_model.adjacent_tokens(corpus), log_frequencies(corpus.counts), log.beat)
    if settings.fast.neighbour_init:
        init.toward_neighbours(model.encoder)
