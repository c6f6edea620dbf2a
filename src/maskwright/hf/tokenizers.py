"""Tokenizers from Transformers folders and the Hub, and as files that stock Transformers loads."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from maskwright.config.architecture import ModelConfig
from maskwright.data.corpus import store
from maskwright.data.tokenizer import load as tokenizer_load
from maskwright.data.tokenizer.vocabulary import SPECIALS, Vocabulary, as_published, complete
from maskwright.errors import InputError
from maskwright.hf import hub
from maskwright.hf.hub import loading, quiet_transformers


def load(name: str, lowercase: bool | None) -> Vocabulary:
    """Load a tokenizer from a file, a corpus, a run, a Transformers folder or the Hub."""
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
    return from_hf(hub.tokenizer_folder(name), name, lowercase)


def from_hf(folder: Path, name: str, lowercase: bool | None = None, *, is_trained: bool = False) -> Vocabulary:
    """Load a folder's tokenizer. One that `is_trained` with, or is fit for an encoder as it is, stays as published."""
    with quiet_transformers() as transformers, loading(name, "tokenizer"):
        if xlm := _original_xlm(folder):
            return xlm
        loaded = transformers.AutoTokenizer.from_pretrained(folder, **_unstated_case(folder, lowercase))
        tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    # Given a folder without tokenizer files, Transformers builds one of special tokens alone.
    if tokenizer.get_vocab_size() <= len(loaded.all_special_tokens):
        raise InputError("bad-tokenizer", f"{name} has no tokenizer files.", "Save the tokenizer beside the model.")
    known = {role: str(token) for role in (*SPECIALS, "bos", "eos") if (token := getattr(loaded, f"{role}_token"))}
    if is_trained or ("mask" in known and loaded.num_special_tokens_to_add()):
        return as_published(tokenizer, known)
    return complete(tokenizer, known)


def _unstated_case(folder: Path, lowercase: bool | None) -> dict[str, Any]:
    """Return how to treat case for a folder that has a vocab.txt and does not say. Transformers would lowercase."""
    config = folder / "tokenizer_config.json"
    is_stated = (folder / "tokenizer.json").exists() or (config.exists() and b'"do_lower_case"' in config.read_bytes())
    if is_stated or not (folder / "vocab.txt").is_file():
        return {}
    uncased, strip_accents = tokenizer_load.wordpiece_options(folder / "vocab.txt", lowercase)
    return {"do_lower_case": uncased, "strip_accents": strip_accents}


def _original_xlm(folder: Path) -> Vocabulary | None:
    """Read a published XLM model's vocabulary, if this is one. Its own Python tokenizer would need Moses."""
    config, vocab, merges = (folder / file for file in ("config.json", "vocab.json", "merges.txt"))
    if (folder / "tokenizer.json").exists() or not all(file.is_file() for file in (config, vocab, merges)):
        return None
    if json.loads(config.read_bytes()).get("model_type") != "xlm":
        return None
    return tokenizer_load.xlm_tokenizer(json.loads(vocab.read_bytes()), merges, None)


def save(vocabulary: Vocabulary, config: ModelConfig, folder: Path, longest_input: int) -> None:
    """Write the tokenizer as the generic class: a named one, such as BertTokenizer, would use its own normaliser."""
    # The mask only stands in for these.
    lacking = {role for role in ("unk", "cls", "sep") if vocabulary.ids[role] == vocabulary.ids["mask"]}
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # its name in Transformers 4, which 5 still knows
        "model_max_length": longest_input,
        "model_input_names": ["input_ids", *(["token_type_ids"] if config.segments > 1 else []), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": vocabulary.token(role) for role in SPECIALS if role not in lacking},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2), encoding="utf-8")
    (folder / "tokenizer.json").write_text(vocabulary.tokenizer.to_str(), encoding="utf-8")
