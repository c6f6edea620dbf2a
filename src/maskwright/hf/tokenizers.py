"""Tokenizers from Transformers folders and the Hub, and as files that stock Transformers loads."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from maskwright.config.architecture import Architecture
from maskwright.data.corpus import store
from maskwright.data.tokenizer import load as tokenizer_load
from maskwright.data.tokenizer.vocabulary import SPECIALS, Vocabulary, complete
from maskwright.errors import InputError
from maskwright.hf import library as hf_library


def load(name: str, lowercase: bool | None) -> Vocabulary:
    path = Path(name).expanduser()
    if path.is_file():
        return tokenizer_load.load(path, lowercase)
    for corpus in (path, path / "corpus"):
        if store.is_corpus(corpus):
            return store.open_corpus(corpus).vocabulary
    if path.is_dir() and not any((path / file).exists() for file in ("config.json", "tokenizer_config.json")):
        for file in (path / "tokenizer.json", path / "vocab.txt", *sorted(path.glob("*.model"))):
            if file.is_file():
                return tokenizer_load.load(file, lowercase)
    return from_stock(hf_library.locate(name, "tokenizer"), name)


def from_stock(source: str, name: str) -> Vocabulary:
    with hf_library.library() as library, hf_library.loading(name, "tokenizer"):
        if xlm := _original_xlm(library, source):
            return xlm
        loaded = library.AutoTokenizer.from_pretrained(source)
        tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    # Given a folder without tokenizer files, Transformers builds one of special tokens alone.
    if tokenizer.get_vocab_size() <= len(loaded.all_special_tokens):
        raise InputError("bad-tokenizer", f"{name} has no tokenizer files.", "Save the tokenizer beside the model.")
    return complete(tokenizer, {role: str(token) for role in SPECIALS if (token := getattr(loaded, f"{role}_token"))})


def _original_xlm(library: Any, source: str) -> Vocabulary | None:
    """The published XLM models have only a Python tokenizer, which needs Moses."""

    def find(file: str) -> str | None:
        found: str | None = library.utils.cached_file(source, file, _raise_exceptions_for_missing_entries=False)
        return found

    config = find("config.json")
    if not config or json.loads(Path(config).read_bytes()).get("model_type") != "xlm" or find("tokenizer.json"):
        return None
    vocab, merges = find("vocab.json"), find("merges.txt")
    return (
        tokenizer_load.xlm_tokenizer(json.loads(Path(vocab).read_bytes()), Path(merges), None)
        if vocab and merges
        else None
    )


def save(vocabulary: Vocabulary, shape: Architecture, folder: Path) -> None:
    """As the generic class: a named one, such as BertTokenizer, would put its own normaliser in."""
    config = {
        "tokenizer_class": "TokenizersBackend",
        "model_max_length": shape.max_positions,
        "model_input_names": ["input_ids", *(["token_type_ids"] if shape.segments > 1 else []), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": vocabulary.token(role) for role in SPECIALS},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    (folder / "tokenizer.json").write_text(vocabulary.tokenizer.to_str(), encoding="utf-8")
