"""Tokenizers from single files: tokenizer.json, vocab.txt, SentencePiece models, and fastBPE codes."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from maskwright.data.readers.open import head_text, record_lines
from maskwright.data.tokenizer.train import with_metaspace
from maskwright.data.tokenizer.vocabulary import SPECIALS, Vocabulary, complete
from maskwright.errors import InputError, first_line

_XLM_RESERVED = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{number}>" for number in range(10))]


def load(path: Path, lowercase: bool | None) -> Vocabulary:
    if path.suffix.lower() in (".model", ".spm"):
        return complete(_sentencepiece(path, lowercase))
    head = head_text(path, None, 4096).lstrip()
    if path.suffix.lower() == ".json":
        try:
            return complete(Tokenizer.from_str("".join(record_lines(path, None))))
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise _unreadable(path, f"it is not a tokenizer.json ({first_line(error)})") from None
    if re.match(r"(\S+ (\S+ )?\d+\n){2}", head):
        return _fastbpe(path, lowercase)
    return complete(_wordpiece(path, lowercase))


def _unreadable(path: Path, cause: str) -> InputError:
    fix = "Give a vocab.txt, tokenizer.json, SentencePiece .model, fastBPE codes, a folder or a Hub name."
    return InputError("bad-tokenizer", f"Cannot use {path} as a tokenizer: {cause}.", fix)


def _uncased(pieces: Iterable[str], lowercase: bool | None) -> bool:
    if lowercase is not None:
        return lowercase
    return not any(re.search("[A-Z]", piece) for piece in pieces if not re.fullmatch(r"\[.+]|<.+>", piece))


def _wordpiece(path: Path, lowercase: bool | None) -> Tokenizer:
    pieces = [line.rstrip("\n").strip(" \t") for line in record_lines(path, None)]
    while pieces and not pieces[-1]:
        pieces.pop()
    if missing := [name for name in SPECIALS.values() if name not in pieces]:
        raise _unreadable(path, f"a WordPiece vocabulary needs a line for {', '.join(missing)}")
    # A repeated line keeps its number under a name that no text produces, so later ids stay where they were.
    last = {piece: index for index, piece in enumerate(pieces)}
    vocab = {piece if last[piece] == index else f"[repeat {index}]": index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=SPECIALS["unk"]))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=_uncased(pieces, lowercase))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _sentencepiece(path: Path, lowercase: bool | None) -> Tokenizer:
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
        vocab = {piece: index for index, piece in enumerate(scores)}
        by_rank = sorted(scores, key=lambda piece: -scores[piece])
        splits = [(piece[:cut], piece[cut:]) for piece in by_rank for cut in range(1, len(piece))]
        merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
        model = models.BPE(vocab, merges, unk_token=spec.unk_piece, fuse_unk=True, byte_fallback=spec.byte_fallback)
    else:
        raise _unreadable(path, "only Unigram and BPE models are supported")
    steps = [normalizers.Precompiled(table)] if (table := proto.normalizer_spec.precompiled_charsmap) else []
    if _uncased(scores, lowercase):
        # ALBERT's own reader strips accents first, which shows as a vocabulary without any.
        accented = any(re.search("[\u00e0-\u00f6\u0300-\u036f\u0400-\u1fff]", piece) for piece in scores)
        steps = [
            *([] if accented else [normalizers.NFKD(), normalizers.StripAccents()]),
            *steps,
            normalizers.Lowercase(),
        ]
    tokenizer = with_metaspace(model, normalizers.Sequence(steps))
    if spec.byte_fallback:
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return tokenizer


def _fastbpe(path: Path, lowercase: bool | None) -> Vocabulary:
    """Either file may be named; the other lies beside it, with `codes` and `vocab` exchanged in its name."""
    codes, counts = (path.with_name(re.sub("codes|vocab", word, path.name)) for word in ("codes", "vocab"))
    if codes == counts or not codes.is_file() or not counts.is_file():
        raise _unreadable(path, "fastBPE needs two files side by side, named like codes_en and vocab_en")
    try:
        entries = [(word, int(count)) for word, count in _fields(counts)]
    except ValueError:
        raise _unreadable(counts, "a fastBPE vocabulary has a piece and a count on each line") from None
    words = [word for word, _ in sorted(entries, key=lambda entry: (-entry[1], entry[0]))]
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
    merges = [(left, right) for left, right in _merges(codes) if {left, right, left + right} <= vocab.keys()]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", end_of_word_suffix="</w>"))
    uncased = [normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    tokenizer.normalizer = normalizers.Sequence(uncased if _uncased(vocab, lowercase) else [normalizers.NFC()])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.BPEDecoder("</w>")
    return complete(tokenizer)


def _fields(path: Path) -> list[list[str]]:
    return [line.rstrip("\n ").split(" ") for line in record_lines(path, None) if line.strip()]
