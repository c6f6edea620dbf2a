"""Trains a tokenizer that keeps case, accents and marks. The same text always gives the same one."""

import io
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from maskwright.data.tokenizer.vocabulary import SPECIALS, Vocabulary, complete
from maskwright.errors import InputError, first_line

# GPT-2's pattern would cut Hindi and Thai words at every vowel sign. The length limits bound the trainers' time and
# memory on text without spaces; their values, here and in the other trainers, are guesses.
_LETTER = r"[\p{L}\p{M}\x{200c}\x{200d}]"
_BPE_WORDS = rf" ?{_LETTER}{{1,32}}| ?\p{{N}}{{1,4}}| ?[^\s\p{{L}}\p{{N}}]{{1,16}}|\s+(?!\S)|\s+"
_LEAST_RUN_OF_A_NOTATION = 30
_HAN = "\u3400-\u9fff"


def lacks_words(lines: list[str]) -> bool:
    """Say whether text is a notation, such as proteins or molecules: ASCII, in runs too long or lonely to be words.

    Scripts without spaces, such as Chinese and Thai, do have words. The thresholds are guesses.
    """
    text = "".join(lines)
    is_ascii = len(text.encode("ascii", "ignore")) > 0.99 * len(text)
    return is_ascii and text.count(" ") * _LEAST_RUN_OF_A_NOTATION < len(text)


def suggested_size(kind: str, characters: int, alphabet: int) -> int:
    """Return a default vocabulary size, a multiple of 64, for a text of this many characters.

    It grows with the square root of the text, so that most tokens are seen often enough to be learned. The factor, the
    cap and the room left beyond the alphabet are guesses.
    """
    letters = 2 * alphabet if kind == "wordpiece" else alphabet  # WordPiece has each also after ##
    size = max(min(8 * math.sqrt(characters), 32768), letters + 512)
    return 64 * round(size / 64)


def train(kind: str, lines: list[str], alphabet: set[str], size: int, lowercase: bool) -> Vocabulary:
    """Train a tokenizer of at most `size` tokens on `lines`, that also covers every character of `alphabet`."""
    normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Lowercase()] if lowercase else [normalizers.NFC()]
    )
    characters = _required_characters(lines, alphabet, normalizer)
    return complete(_TRAINERS[kind](lines, characters, size, normalizer))


def _required_characters(lines: list[str], alphabet: set[str], normalizer: normalizers.Normalizer) -> list[str]:
    """Return, in order, the normalised characters that must not become unknown tokens."""
    seen = alphabet | set(string.printable)
    # Characters may compose in the text, so those of the normalised sample are added to those seen alone.
    for line in lines:
        if not unicodedata.is_normalized("NFC", line):
            seen.update(unicodedata.normalize("NFC", line))
    normalized = set("".join(map(normalizer.normalize_str, seen)))
    # Python also counts four control characters as space, which the tokenizers do not.
    return sorted(c for c in normalized if not c.isspace() or c in "\x1c\x1d\x1e\x1f")


def _require_room(size: int, least: int) -> None:
    if size < least:
        message = f"--vocab-size {size} cannot hold this text's alphabet and the special tokens."
        raise InputError("bad-setting", message, f"Use at least --vocab-size {least}.")


def _wordpiece(lines: list[str], characters: list[str], size: int, normalizer: normalizers.Normalizer) -> Tokenizer:
    """Train a WordPiece tokenizer."""
    short_words = pre_tokenizers.Split(Regex(f"[{_HAN}]|[^{_HAN}]{{1,48}}"), "isolated")
    splitter = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), short_words])
    tokenizer = assembled(models.WordPiece(unk_token=SPECIALS["unk"]), normalizer, splitter, decoders.WordPiece())
    # The trainer numbers its ## pieces in hash order, and breaks ties by number. Listing them first fixes both.
    inner = [f"##{c}" for c in characters if len(splitter.pre_tokenize_str(f"a{c}")) == 1]
    first = [*SPECIALS.values(), *characters, *inner]
    _require_room(size, len(first))
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=first, min_frequency=2, show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    model = models.WordPiece(tokenizer.get_vocab(), unk_token=SPECIALS["unk"])
    return assembled(model, normalizer, splitter, decoders.WordPiece())


def _bpe(lines: list[str], _characters: list[str], size: int, normalizer: normalizers.Normalizer) -> Tokenizer:
    """Train a byte-level BPE tokenizer, whose 256 bytes cover every character."""
    _require_room(size, 256 + len(SPECIALS))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_BPE_WORDS), "isolated"), as_bytes])
    tokenizer = assembled(models.BPE(), normalizer, splitter, decoders.ByteLevel())
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(SPECIALS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        min_frequency=2,
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    # Start again from the bare model, so that `complete` registers the special tokens in its own way.
    return assembled(tokenizer.model, normalizer, splitter, decoders.ByteLevel())


def _unigram(lines: list[str], characters: list[str], size: int, normalizer: normalizers.Normalizer) -> Tokenizer:
    """Train a Unigram tokenizer with SentencePiece, because the `tokenizers` trainer is not deterministic."""
    import sentencepiece

    _require_room(size, len(characters) + len(SPECIALS) + 8)
    words = Counter(word for line in lines for word in re.findall(r"\S{1,64}", normalizer.normalize_str(line)))
    unsampled_characters = set(characters) - set("".join(words))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in sorted(words.items())),
            input_format="tsv",
            model_writer=model,
            vocab_size=size - len(SPECIALS) - len(unsampled_characters),
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            num_threads=4,  # fixed, since the sums depend on it
            minloglevel=2,
        )
    except RuntimeError as error:
        message = f"SentencePiece could not train on this text: {first_line(error)}."
        raise InputError("bad-input", message, "Use --tokenizer bpe, or more text.") from None
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    # Id 0 is SentencePiece's own unknown token.
    scores = {processor.id_to_piece(i): processor.get_score(i) for i in range(1, processor.get_piece_size())}
    missing = sorted({"▁", *characters} - scores.keys())
    rare = dict.fromkeys(missing, min(scores.values()))
    pieces = dict.fromkeys(SPECIALS.values(), 0.0) | scores | rare
    return with_metaspace(models.Unigram(list(pieces.items()), unk_id=list(SPECIALS).index("unk")), normalizer)


def _char(lines: list[str], characters: list[str], size: int, normalizer: normalizers.Normalizer) -> Tokenizer:
    """Make a token of each character. Between words, spaces are one too; in a notation they are only layout."""
    space = "" if lacks_words(lines) else " "
    pieces = [*SPECIALS.values(), *space, *characters]
    _require_room(size, len(pieces))
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token=SPECIALS["unk"])
    normalizer = normalizers.Sequence([normalizer, normalizers.Replace(Regex(r"\s+"), space)])
    tokenizer = assembled(model, normalizer, None, decoders.Fuse())
    # Here a mask stands for one character, and leaves the space before it.
    tokenizer.add_special_tokens([AddedToken(name, normalized=False, special=True) for name in SPECIALS.values()])
    return tokenizer


def with_metaspace(model: models.Model, normalizer: normalizers.Normalizer) -> Tokenizer:
    """Return a tokenizer that splits at whitespace and marks the start of each word with ▁, as SentencePiece does."""
    splitter = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return assembled(model, normalizer, splitter, decoders.Metaspace())


def assembled(model: models.Model, normalizer: normalizers.Normalizer, splitter: Any, decoder: Any) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoder
    return tokenizer


_TRAINERS: dict[str, Callable[[list[str], list[str], int, normalizers.Normalizer], Tokenizer]] = {
    "wordpiece": _wordpiece,
    "bpe": _bpe,
    "unigram": _unigram,
    "char": _char,
}
