"""Loads tokenizers from single files: tokenizer.json, vocab.txt, SentencePiece models, and fastBPE codes."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from maskwright.data.readers.open import record_lines
from maskwright.data.tokenizer.train import assembled, with_metaspace
from maskwright.data.tokenizer.vocabulary import SPECIALS, Vocabulary, complete
from maskwright.errors import InputError, first_line

_XLM_RESERVED = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{number}>" for number in range(10))]
# Two lines that each have one or two pieces and then a count.
_FASTBPE_START = re.compile(r"(\S+ (\S+ )?\d+\n){2}")
# Two lines that each have a piece, a tab and a log-probability.
_SENTENCEPIECE_LISTING = re.compile(r"([^\t\n]+\t(-?0|-[\d.e+-]+)\n){2}")
# Published uncased vocabularies have a few tokens that their own normalizer can never produce. A guess.
_STRAY_SHARE = 0.005


def load(path: Path, lowercase: bool | None) -> Vocabulary:
    """Load a tokenizer file of any supported kind. If `lowercase` is None, it is inferred from the vocabulary."""
    if path.suffix.lower() in (".model", ".spm"):
        return complete(_sentencepiece(path, lowercase))
    head = "".join(islice(filter(str.strip, record_lines(path)), 5))[:4096]
    if path.suffix.lower() == ".json":
        try:
            return complete(Tokenizer.from_str("".join(record_lines(path))))
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise _unreadable(path, f"it is not a tokenizer.json ({first_line(error)})") from None
    if _FASTBPE_START.match(head):
        return _fastbpe(path, lowercase)
    if _SENTENCEPIECE_LISTING.match(head):
        message = f"{path} is SentencePiece's .vocab listing, which lacks what it takes to tokenize."
        raise InputError("bad-tokenizer", message, "Give the .model file that was written beside it.")
    return complete(_wordpiece(path, lowercase))


def _unreadable(path: Path, cause: str) -> InputError:
    fix = "Give a vocab.txt, tokenizer.json, SentencePiece .model, fastBPE codes, a folder or a Hub name."
    return InputError("bad-tokenizer", f"Cannot use {path} as a tokenizer: {cause}.", fix)


def _uncased(pieces: Iterable[str], lowercase: bool | None) -> bool:
    """Return whether to lowercase: as requested, or else if no ordinary token has a capital letter."""
    if lowercase is not None:
        return lowercase
    ordinary = [piece for piece in pieces if not re.fullmatch(r"\[.+]|<.+>", piece)]
    with_capitals = [piece for piece in ordinary if piece != piece.lower()]
    return len(with_capitals) <= _STRAY_SHARE * len(ordinary) and not re.search("[A-Z]", "".join(with_capitals))


def wordpiece_options(path: Path, lowercase: bool | None) -> tuple[bool, bool | None]:
    """Return whether to lowercase for a vocab.txt, and False if accents must stay although BERT would strip them.

    Stripping also takes Hangul syllables apart, so it is left out if the vocabulary has what it would destroy.
    """
    pieces = [line.strip() for line in record_lines(path)]
    uncased = _uncased(pieces, lowercase)
    destroyed = sum(not unicodedata.is_normalized("NFD", piece) for piece in pieces)
    return uncased, False if uncased and destroyed > _STRAY_SHARE * len(pieces) else None


def _wordpiece(path: Path, lowercase: bool | None) -> Tokenizer:
    """Load a BERT vocab.txt, in which a token's id is its line number from zero."""
    pieces = [line.rstrip("\n").strip(" \t") for line in record_lines(path)]
    while pieces and not pieces[-1]:
        pieces.pop()
    if missing := [name for name in SPECIALS.values() if name not in pieces]:
        raise _unreadable(path, f"a WordPiece vocabulary needs a line for {', '.join(missing)}")
    # A repeated line keeps its number under a name that no text produces, so later ids stay where they were.
    last = {piece: index for index, piece in enumerate(pieces)}
    vocab = {piece if last[piece] == index else f"[repeat {index}]": index for index, piece in enumerate(pieces)}
    model = models.WordPiece(vocab, unk_token=SPECIALS["unk"])
    uncased, strip_accents = wordpiece_options(path, lowercase)
    normalizer = normalizers.BertNormalizer(lowercase=uncased, strip_accents=strip_accents)
    return assembled(model, normalizer, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece())


def _sentencepiece(path: Path, lowercase: bool | None) -> Tokenizer:
    """Convert a SentencePiece model, keeping its token ids."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    if not proto.pieces:
        raise _unreadable(path, "it is not a SentencePiece model")
    spec = proto.trainer_spec
    scores = {piece.piece: piece.score for piece in proto.pieces}
    if spec.model_type == spec.UNIGRAM:
        model = models.Unigram(list(scores.items()), spec.unk_id, spec.byte_fallback)
    elif spec.model_type == spec.BPE:
        model = _sentencepiece_bpe(scores, spec)
    else:
        raise _unreadable(path, "only Unigram and BPE models are supported")
    normalizer = _sentencepiece_normalizer(scores, proto.normalizer_spec.precompiled_charsmap, lowercase)
    tokenizer = with_metaspace(model, normalizer)
    if spec.byte_fallback:
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return tokenizer


def _sentencepiece_bpe(scores: dict[str, float], spec: Any) -> models.Model:
    """Return a BPE model. SentencePiece stores no merges, so each way to join two tokens into a third is one."""
    vocab = {piece: index for index, piece in enumerate(scores)}
    by_rank = sorted(scores, key=lambda piece: -scores[piece])
    splits = [(piece[:cut], piece[cut:]) for piece in by_rank for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    return models.BPE(vocab, merges, unk_token=spec.unk_piece, fuse_unk=True, byte_fallback=spec.byte_fallback)


def _sentencepiece_normalizer(
    pieces: Collection[str], charsmap: bytes, lowercase: bool | None
) -> normalizers.Normalizer:
    uncased = _uncased(pieces, lowercase)
    steps = []
    # ALBERT's own reader strips accents first, which shows as a vocabulary without any.
    if uncased and not any(re.search("[\u00e0-\u00f6\u0300-\u036f\u0400-\u1fff]", piece) for piece in pieces):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if charsmap:
        steps.append(normalizers.Precompiled(charsmap))
    if uncased:
        steps.append(normalizers.Lowercase())
    return normalizers.Sequence(steps)


def _fastbpe(path: Path, lowercase: bool | None) -> Vocabulary:
    """Load fastBPE's codes and vocabulary, with the token ids that XLM gives them.

    Either file may be named; the other lies beside it, with `codes` and `vocab` exchanged in its name.
    """
    codes = path.with_name(path.name.replace("vocab", "codes"))
    counts = path.with_name(path.name.replace("codes", "vocab"))
    if codes == counts or not codes.is_file() or not counts.is_file():
        raise _unreadable(path, "fastBPE needs two files side by side, named like codes_en and vocab_en")
    try:
        entries = [(word, int(count)) for word, count in _fields(counts)]
    except ValueError:
        raise _unreadable(counts, "a fastBPE vocabulary has a piece and a count on each line") from None
    most_frequent_first = sorted((-count, word) for word, count in entries)
    words = [word for _, word in most_frequent_first]
    pieces = [word.removesuffix("@@") if word.endswith("@@") else f"{word}</w>" for word in words]
    # XLM's ids come first. Merges also pass through pieces that never stand in its text, which are appended.
    passing = [piece for left, right in _merges(codes) for piece in (left, right, left + right)]
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys([*_XLM_RESERVED, *pieces, *passing]))}
    return xlm_tokenizer(vocab, codes, lowercase)


def _merges(codes: Path) -> list[tuple[str, str]]:
    rows = [fields for fields in _fields(codes) if not fields[0].startswith("#version")]
    if any(len(fields) not in (2, 3) for fields in rows):
        raise _unreadable(codes, "fastBPE codes have two pieces and a count on each line")
    return [(left, right) for left, right, *_ in rows]


def xlm_tokenizer(vocab: dict[str, int], codes: Path, lowercase: bool | None) -> Vocabulary:
    """Return XLM's BPE tokenizer for a vocabulary and a file of merges."""
    merges = [(left, right) for left, right in _merges(codes) if {left, right, left + right} <= vocab.keys()]
    model = models.BPE(vocab, merges, unk_token="<unk>", end_of_word_suffix="</w>")
    folding = [normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    normalizer = normalizers.Sequence(folding if _uncased(vocab, lowercase) else [normalizers.NFC()])
    return complete(assembled(model, normalizer, pre_tokenizers.BertPreTokenizer(), decoders.BPEDecoder("</w>")))


def _fields(path: Path) -> list[list[str]]:
    return [line.rstrip("\n ").split(" ") for line in record_lines(path) if line.strip()]
