"""Opens or builds the corpus that a command's TEXT arguments and reading options describe."""

from dataclasses import replace
from pathlib import Path

from maskwright.config.schema import Settings
from maskwright.data.corpus import store
from maskwright.data.corpus.build import CorpusSpec, build_corpus
from maskwright.data.corpus.store import Corpus
from maskwright.data.readers.sources import find_sources
from maskwright.data.tokenizer.train import KINDS as TOKENIZER_KINDS
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError, closest
from maskwright.runtime.context import RankContext
from maskwright.telemetry.log import Log, StageKind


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
    return vocabulary


def prepared_folder(text: list[str]) -> Path | None:
    """Return the prepared corpus that the TEXT arguments name, if they name one."""
    paths = [Path(name).expanduser() for name in text]
    corpora = [path for path in paths if store.is_corpus(path)]
    if corpora and len(text) > 1:
        message = f"{corpora[0]} is a prepared corpus, which cannot be mixed with other input."
        raise InputError("bad-input", message, "Prepare all the text together.")
    return corpora[0] if corpora else None


def check_inputs(settings: Settings) -> None:
    """Refuse a wrong path at once, before anything is loaded or created."""
    names = [] if prepared_folder(settings.text) else list(settings.text)
    if settings.valid:
        names.append(settings.valid)
    find_sources(names, None, Log())


def obtain(
    settings: Settings, vocabulary: Vocabulary | None, folder: Path, context: RankContext, *, replaces: bool
) -> Corpus:
    """Return the prepared corpus that the settings name, or else one built in `folder`."""
    valid = find_sources([settings.valid], settings.language, context.log) if settings.valid else []
    prepared = prepared_folder(settings.text)
    if not prepared:
        train = find_sources(settings.text, settings.language, context.log)
        return build_corpus(CorpusSpec(train, valid, settings, vocabulary, replaces), folder, context)
    corpus = store.open_corpus(prepared)
    _require_tokenizer(corpus, vocabulary, settings)
    if not valid:
        return corpus
    folder.mkdir(exist_ok=True)
    only_valid = build_corpus(CorpusSpec([], valid, settings, corpus.vocabulary, replaces), folder / "valid", context)
    return replace(corpus, valid=only_valid.valid)


def for_evaluation(settings: Settings, vocabulary: Vocabulary, folder: Path, context: RankContext) -> Corpus:
    """Return the prepared corpus that the settings name, or else all of their text as a validation split."""
    if prepared_folder(settings.text):
        return obtain(settings, vocabulary, folder, context, replaces=True)
    sources = find_sources(settings.text, settings.language, context.log)
    return build_corpus(CorpusSpec([], sources, settings, vocabulary), folder, context)


def _require_tokenizer(corpus: Corpus, vocabulary: Vocabulary | None, settings: Settings) -> None:
    used = corpus.index["options"]
    if vocabulary:
        same = vocabulary.pieces == corpus.vocabulary.pieces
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
