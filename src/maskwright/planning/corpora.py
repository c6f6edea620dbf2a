"""From the TEXT arguments and reading options to an open corpus."""

from dataclasses import replace
from pathlib import Path

from maskwright.config.schema import Settings
from maskwright.data.corpus import build, store
from maskwright.data.corpus.store import Corpus
from maskwright.data.readers.sources import find_sources
from maskwright.data.tokenizer import train as tokenizer_train
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError, nearest
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.log import Log


def given_vocabulary(settings: Settings, log: Log) -> Vocabulary | None:
    """None if a tokenizer is to be trained."""
    name = settings.tokenizer
    if name is None or name in tokenizer_train.KINDS:
        return None
    guess = nearest(name.lower(), tokenizer_train.KINDS)
    if guess.startswith("Did") and not Path(name).exists() and name.isalpha():
        raise InputError("bad-setting", f"There is no tokenizer {name!r}.", guess)
    from maskwright.hf import tokenizers

    log.stage(f"loading the tokenizer {name}")
    vocabulary = tokenizers.load(name, settings.lowercase)
    if settings.vocab_size not in (None, vocabulary.size):
        message = f"--vocab-size is {settings.vocab_size:,}, but the tokenizer {name} has {vocabulary.size:,} pieces."
        raise InputError("tokenizer-mismatch", message, "Drop --vocab-size, or train one with --tokenizer bpe.")
    return vocabulary


def prepared_folder(text: list[str]) -> Path | None:
    folders = [path for name in text if store.is_corpus(path := Path(name).expanduser())]
    if folders and len(text) > 1:
        message = f"{folders[0]} is a prepared corpus, which cannot be mixed with other input."
        raise InputError("bad-input", message, "Prepare all the text together.")
    return folders[0] if folders else None


def check_inputs(settings: Settings) -> None:
    """So that a wrong path is refused at once, before anything is loaded or created."""
    text = [] if prepared_folder(settings.text) else settings.text
    find_sources([*text, *filter(None, [settings.valid])], None, Log())


def obtain(
    settings: Settings, vocabulary: Vocabulary | None, folder: Path, log: Log, world: ProcessGroup, *, replaces: bool
) -> Corpus:
    """The prepared corpus that the settings name, or else one built in `folder`."""
    valid = find_sources([settings.valid], settings.language, log) if settings.valid else []
    if prepared := prepared_folder(settings.text):
        corpus = store.open_corpus(prepared)
        _require_tokenizer(corpus, vocabulary, settings)
        if not valid:
            return corpus
        held_out = build.build(
            build.CorpusSpec([], valid, settings, corpus.vocabulary, replaces), folder / "valid", log, world
        )
        return replace(corpus, valid=held_out.valid)
    train = find_sources(settings.text, settings.language, log)
    return build.build(build.CorpusSpec(train, valid, settings, vocabulary, replaces), folder, log, world)


def _require_tokenizer(corpus: Corpus, vocabulary: Vocabulary | None, settings: Settings) -> None:
    if vocabulary:
        same = vocabulary.pieces == corpus.vocabulary.pieces
    else:
        used = corpus.index["options"]
        same = settings.tokenizer in (None, used["tokenizer"]) and settings.lowercase in (None, bool(used["lowercase"]))
        same &= settings.vocab_size in (None, used["vocab_size"], corpus.vocabulary.size)
    if not same:
        name = settings.tokenizer or settings.from_
        message = f"{corpus.folder} was prepared with another tokenizer than {name or 'these options ask for'}."
        fix = f"Prepare the text again{f' with --tokenizer {name}' if name else ''}, or name the text itself."
        raise InputError("tokenizer-mismatch", message, fix)
