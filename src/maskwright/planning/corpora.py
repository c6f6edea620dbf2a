"""Opens or builds the corpus that a command's TEXT arguments and reading options describe."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from maskwright.config import catalogue
from maskwright.config.catalogue import refuse_idle
from maskwright.config.fields import TOKENIZER_KINDS
from maskwright.config.schema import Settings
from maskwright.data.corpus import store
from maskwright.data.corpus.build import CorpusSpec, build_corpus
from maskwright.data.corpus.store import Corpus
from maskwright.data.readers import text as text_reader
from maskwright.data.readers.detect import FILE_OPTIONS
from maskwright.data.readers.documents import EXTRACTORS
from maskwright.data.readers.open import COMPRESSED
from maskwright.data.readers.sources import Source, find_sources
from maskwright.data.tokenizer import added_words
from maskwright.data.tokenizer.train import lacks_words, suggested_size
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError, closest
from maskwright.health.corpus import warn_of_unread
from maskwright.runtime.context import RankContext
from maskwright.runtime.signals import StopFlag
from maskwright.storage import files
from maskwright.storage.buckets import inputs
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log, StageKind

# Both are guesses. Shorter sequences are recipes' defaults, and cost little if documents do not fill them.
_USUAL_SEQ_LEN = 256
_SHORT_DOCUMENT_RATIO = 4
# Enough to tell words from a notation.
_SAMPLED_FILES = 8
_SAMPLED_LINES = 500
_SAMPLED_CHARACTERS = 200
# Guesses, for a forecast.
_TEXT_PER_BYTE = {**dict.fromkeys(COMPRESSED, 3), ".parquet": 2, ".html": 0.2, ".htm": 0.2, ".pdf": 0.05}
_BYTES_PER_TOKEN = 4.4
_USUAL_ALPHABET = 128


def given_vocabulary(settings: Settings, log: Log) -> Vocabulary | None:
    """Load the tokenizer that the settings name. Returns None if one is to be trained."""
    name = settings.tokenizer
    if name is None or name in TOKENIZER_KINDS:
        return None
    kind = closest(name.lower(), TOKENIZER_KINDS)
    if kind and name.isalpha() and not Path(name).exists():
        raise InputError("bad-setting", f"There is no tokenizer {name!r}.", f"Did you mean {kind}?")
    from maskwright.hf import tokenizers  # may load torch, which `prepare` otherwise does without

    log.stage(f"loading the tokenizer {name}", kind=StageKind.LOADING)
    vocabulary = tokenizers.load(name, settings.lowercase)
    if settings.vocab_size not in (None, vocabulary.size):
        message = f"--vocab-size is {settings.vocab_size:,}, but the tokenizer {name} has {vocabulary.size:,} pieces."
        raise InputError("tokenizer-mismatch", message, "Drop --vocab-size, or train one with --tokenizer bpe.")
    require_case(settings, vocabulary, name)
    return vocabulary


def require_case(settings: Settings, vocabulary: Vocabulary, name: str) -> None:
    lowercases = vocabulary.lowercases
    if settings.lowercase not in (None, lowercases):
        given = "--lowercase" if settings.lowercase else "--no-lowercase"
        message = f"{given} cannot apply: the tokenizer of {name} {'lower-cases' if lowercases else 'keeps case'}."
        raise InputError("tokenizer-mismatch", message, f"Drop {given}.")


def refuse_idle_options(settings: Settings, model_vocabulary: Vocabulary | None = None) -> None:
    """Refuse options that a new pretraining run would not act on. `model_vocabulary` is that of `--from`."""
    catalogue.refuse_unused(settings, "pretrain")
    if model_vocabulary:
        require_case(settings, model_vocabulary, str(settings.from_))
        if settings.vocab_size not in (None, model_vocabulary.size):
            refuse_idle(settings, ["vocab_size"], f"{settings.from_} brings its {model_vocabulary.size:,} tokens")
    prepared = prepared_folder(settings.text)
    if prepared:
        used = store.open_corpus(prepared).index["options"]
        reading = ["dedup", "add_words"]
        if not settings.valid:
            reading += ["text_column", "documents", "sentences", *FILE_OPTIONS]
        changed = [name for name in reading if getattr(settings, name) != used.get(name)]
        refuse_idle(settings, changed, f"{prepared} is already prepared")


def warn_of_short_documents(corpus: Corpus, settings: Settings, learned_length: int | None, log: Log) -> None:
    """Warn if long sequences were asked for, but the documents are too short to teach them.

    `learned_length` is the starting model's context, if the run extends it.
    """
    lengths = corpus.index["audit"]["document_tokens"]
    are_far_shorter = settings.longest_row > max(_USUAL_SEQ_LEN, _SHORT_DOCUMENT_RATIO * lengths["p95"])
    if are_far_shorter or lengths["p95"] <= (learned_length or 0):
        message = (
            f"Sequences hold {settings.longest_row:,} tokens, but the median document has {lengths['median']:,} and "
            f"95% have at most {lengths['p95']:,}. Attention stays inside a document, so no long context is learned."
        )
        fix = "If each file is one document, prepare the text with --documents file; otherwise lower --seq-len."
        log.emit(Finding("corpus-layout", "warning", message, fix))


def prepared_folder(text: list[str]) -> Path | None:
    """Return the prepared corpus that the TEXT arguments name, if they name one."""
    paths = [Path(inputs.cached(name)).expanduser() for name in text]
    corpora = [path for path in paths if store.is_corpus(path)]
    if corpora and len(text) > 1:
        message = f"{corpora[0]} is a prepared corpus, which cannot be mixed with other input."
        raise InputError("bad-input", message, "Prepare all the text together.")
    return corpora[0] if corpora else None


class CorpusSize(NamedTuple):
    tokens: int
    vocab_size: int
    # Otherwise both are estimates.
    is_counted: bool


def estimated_size(settings: Settings) -> CorpusSize:
    """Return a prepared corpus's size; or that of text, from its files' sizes, to within a factor of about two."""
    if prepared := prepared_folder(settings.text):
        corpus = store.open_corpus(prepared)
        return CorpusSize(corpus.num_tokens, corpus.vocabulary.size, True)
    sources = find_sources(settings.text, settings.language, Log(), "train")
    paths = [path for source in sources for path in (source.path, source.aligned) if path]
    characters = round(sum(files.bytes_within(path) * _TEXT_PER_BYTE.get(path.suffix.lower(), 1) for path in paths))
    is_trained = settings.tokenizer in TOKENIZER_KINDS
    if settings.tokenizer == "char" or (is_trained and lacks_words(_first_lines(sources, settings))):
        return CorpusSize(max(1, characters), _USUAL_ALPHABET, False)
    vocab_size = settings.vocab_size or suggested_size(settings.tokenizer or "bpe", characters, _USUAL_ALPHABET)
    return CorpusSize(max(1, round(characters / _BYTES_PER_TOKEN)), vocab_size, False)


def check_inputs(settings: Settings, log: Log, stop: StopFlag) -> None:
    """Fetch the inputs that are in buckets, and refuse a wrong path, before anything is loaded or created."""
    for name in filter(None, [*settings.text, *settings.unlabelled, settings.valid]):
        inputs.fetch(name, log, stop)
    names = [] if prepared_folder(settings.text) else list(settings.text)
    if settings.valid:
        names.append(settings.valid)
    find_sources([*names, *settings.unlabelled], None, Log(), split=None)


def obtain(
    settings: Settings,
    vocabulary: Vocabulary | None,
    folder: Path,
    context: RankContext,
    *,
    replaces: bool,
    resumed_with: Vocabulary | None = None,
    may_choose: bool = False,
) -> Corpus:
    """Return the prepared corpus that the settings name, or else one built in `folder`.

    A run that is `resumed_with` its vocabulary trains none, and adds no words. `may_choose` says that the kind of
    tokenizer is only the recipe's, and gives way to one that suits the text.
    """
    if resumed_with:  # the stored names may not have been given again
        for name in settings.text:
            inputs.fetch(name, context.log, context.stop)
    valid = (
        find_sources([settings.valid], settings.language, context.log, "valid", context.world) if settings.valid else []
    )
    prepared = prepared_folder(settings.text)
    if not prepared:
        train = find_sources(settings.text, settings.language, context.log, "train", context.world)
        if may_choose and lacks_words(_first_lines(train, settings)):
            context.log.note(
                "This text has no words, so each character is a token, in its own case (--tokenizer char). Longer "
                "pieces would cut like sequences in unlike places."
            )
            settings = settings.model_copy(update={"tokenizer": "char"})
        words = None if resumed_with and vocabulary else added_words.requested(settings.add_words)
        spec = CorpusSpec(train, valid, settings, vocabulary, replaces, words, resumed_with)
        return build_corpus(spec, folder, context)
    corpus = store.open_corpus(prepared)
    _require_tokenizer(corpus, vocabulary, settings)
    warn_of_unread(corpus.index.get("unread", []), context.log)
    if not valid:
        return corpus
    folder.mkdir(exist_ok=True)
    only_valid = build_corpus(CorpusSpec([], valid, settings, corpus.vocabulary, replaces), folder / "valid", context)
    return replace(corpus, valid=only_valid.valid)


def _first_lines(sources: Sequence[Source], settings: Settings) -> list[str]:
    """Return the start of a few files, spread over the list. Those whose text has to be extracted give none."""
    lines: list[str] = []
    for source in sources[:: math.ceil(len(sources) / _SAMPLED_FILES)]:
        if (file := text_reader.inspect(source, settings)).format not in (*EXTRACTORS, "tfrecord"):
            items = text_reader.read(source, file, text_reader.ReaderContext(settings))
            lines += (line[:_SAMPLED_CHARACTERS] for line in islice(filter(None, items), _SAMPLED_LINES))
    return lines


def for_evaluation(settings: Settings, vocabulary: Vocabulary, folder: Path, context: RankContext) -> Corpus:
    """Return the prepared corpus that the settings name, or else all of their text as a validation split."""
    if prepared_folder(settings.text):
        corpus = obtain(settings, vocabulary, folder, context, replaces=True)
        if corpus.vocabulary.size > vocabulary.size:
            message = f"{corpus.folder} has added words, which {settings.from_} lacks."
            raise InputError("tokenizer-mismatch", message, "Name the text itself.")
        return corpus
    sources = find_sources(settings.text, settings.language, context.log, "valid", context.world)
    return build_corpus(CorpusSpec([], sources, settings, vocabulary), folder, context)


def _require_tokenizer(corpus: Corpus, vocabulary: Vocabulary | None, settings: Settings) -> None:
    used = corpus.index["options"]
    if vocabulary:
        pieces = corpus.vocabulary.pieces
        same = vocabulary.pieces == (pieces[: vocabulary.size] if used.get("add_words") else pieces)
    else:
        same = (
            settings.tokenizer in (None, used["tokenizer"])
            and settings.lowercase in (None, bool(used["lowercase"]))
            and settings.vocab_size in (None, used["vocab_size"], corpus.vocabulary.size)
        )
    if same:
        return
    name = settings.tokenizer or settings.from_
    message = f"{corpus.folder} was prepared with another tokenizer than {name or 'these options ask for'}."
    with_it = f" with --tokenizer {name}" if name else ""
    raise InputError("tokenizer-mismatch", message, f"Prepare the text again{with_it}, or name the text itself.")
