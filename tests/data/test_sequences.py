"""FASTA, the `char` tokenizer, and text without words."""

import gzip
import random
import unicodedata
from itertools import pairwise

import pytest
import transformers
from helpers import codes, events, shared

import maskwright
from maskwright import InputError
from maskwright.data.corpus.store import open_corpus
from maskwright.data.tokenizer.train import lacks_words
from maskwright.health.learning import is_stuck

DRAW = random.Random(0)
PROTEINS = ["M" + "".join(DRAW.choices("ACDEFGHIKLMNPQRSTVWY", k=DRAW.randrange(20, 200))) for _ in range(150)]
MOLECULES = ["".join(DRAW.choices(["c1ccccc1", "C1CCCCC1", "C(=O)", "N", "[C@@H]", "Cl"], k=6)) for _ in range(400)]


def fasta(sequences=PROTEINS, width=60, between=""):
    def wrapped(sequence):
        return "\n".join(sequence[at : at + width] for at in range(0, len(sequence), width))

    return "".join(f">sp|P{n}|X Protein {n}, A>G\n{wrapped(each)}\n{between}" for n, each in enumerate(sequences))


def texts_of(folder):
    corpus = open_corpus(folder)
    decode = corpus.vocabulary.tokenizer.decode
    parts = [*corpus.train, *corpus.valid]
    return sorted(decode(part.tokens[a:b].tolist()) for part in parts for a, b in pairwise(part.documents))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.fasta", fasta().encode()),
        ("a.FAA.gz", gzip.compress(fasta().encode())),
        ("a.fa", fasta(width=10_000).encode()),
        ("windows.txt", fasta(between="\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("titled.txt", f"Proteins of March\n\n;a comment\n{fasta()}".encode()),
        ("joined.fasta", (fasta(PROTEINS[:70]).rstrip() + fasta(PROTEINS[70:])).encode()),
        ("long-header.fasta", fasta().replace("Protein 3,", "MANY NAMES " * 2000).encode()),
        ("empty-record.fasta", f">nothing\n{fasta()}".encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fasta_gives_its_sequences_and_nothing_else(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    result = maskwright.prepare(tmp_path / name, tmp_path / "corpus")
    assert texts_of(tmp_path / "corpus") == sorted(PROTEINS)
    assert result.tokens == sum(map(len, PROTEINS))


def test_a_chromosome_is_read_whole_and_keeps_its_case(tmp_path):
    bases = "".join(DRAW.choices("ACGTacgt", k=600_000))
    (tmp_path / "genome.fna").write_text(fasta([bases], width=10**6))
    assert maskwright.prepare(tmp_path / "genome.fna", tmp_path / "corpus").tokens == len(bases)
    assert all(text in bases for text in texts_of(tmp_path / "corpus"))


@pytest.mark.parametrize(("content", "place"), [("\n".join(PROTEINS), "line 1"), ("Words.\n" * 50, "no line of it")])
def test_fasta_without_headers_is_refused(content, place, tmp_path):
    (tmp_path / "a.fasta").write_text(content)
    with pytest.raises(InputError, match=place):
        maskwright.prepare(tmp_path / "a.fasta", tmp_path / "corpus")


def test_quoted_mail_and_persian_are_not_fasta(tmp_path):
    (tmp_path / "train.fa").write_text("".join(f"> Will {n} do?\nYes\nIt will, thank you.\n\n" for n in range(100)))
    maskwright.prepare(tmp_path / "train.fa", tmp_path / "corpus")
    assert all(text.startswith("> Will") for text in texts_of(tmp_path / "corpus"))


@pytest.mark.parametrize("recipe", ["modern", "albert"])
def test_text_without_words_gets_characters_and_is_told_why(recipe, train, run, tmp_path, capsys):
    (tmp_path / "smiles.txt").write_text("\n".join(MOLECULES))
    options = {"recipe": recipe, "set": {"objective.names": "mlm"}}
    train(tmp_path / "smiles.txt", steps=2, **options)
    assert "has no words" in capsys.readouterr().err
    settings = events(run, "start")[0]["settings"]
    assert (settings["tokenizer"], settings["objective"]["pooled_weight"]) == ("char", 0)
    assert (settings["optimizer"]["muon_transform"], settings["optimizer"]["muon_steps"]) == (False, 5)
    assert events(run, "step")[0]["losses"]["mlm"] > 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.tokenize("c1C [MASK]Cl") == ["c", "1", "C", "[MASK]", "C", "l"]
    assert train(tmp_path / "smiles.txt", steps=3, **options).step == 3


def test_a_named_kind_wins(tmp_path):
    (tmp_path / "smiles.txt").write_text("\n".join(MOLECULES))
    assert (
        maskwright.prepare(tmp_path / "smiles.txt", tmp_path / "a", tokenizer="bpe").audit["characters_per_token"] > 1.2
    )


@pytest.mark.parametrize("language", ["ar", "hi", "ja", "ru", "zh"])
def test_a_script_without_spaces_has_words(language):
    assert not lacks_words(shared(f"scripts/{language}.txt").read_text().splitlines())


@pytest.mark.parametrize("kind", [None, "char", "wordpiece", "unigram"])
def test_tone_marks_survive(kind, tmp_path):
    line = unicodedata.normalize("NFD", "Ọjọ́ ọ̀la ni Àbíké ń bọ̀ wá sí ilé ẹ̀kọ́")
    (tmp_path / "yo.txt").write_text("".join(f"{line} {n}\n" for n in range(100)))
    maskwright.prepare(tmp_path / "yo.txt", tmp_path / "corpus", tokenizer=kind)
    assert texts_of(tmp_path / "corpus")[0] == unicodedata.normalize("NFC", f"{line} 0")


def test_between_words_a_mask_stands_for_one_character(text, tmp_path):
    maskwright.prepare(text, tmp_path / "corpus", tokenizer="char")
    tokenizer = open_corpus(tmp_path / "corpus").vocabulary.tokenizer
    assert tokenizer.encode("a [MASK]t").tokens == ["[CLS]", "a", " ", "[MASK]", "t", "[SEP]"]


def test_molecules_that_differ_in_case_or_bonds_are_no_duplicates(tmp_path):
    distinct = [f"{ring}{bond}C{'C' * n}" for n in range(5) for ring in ("c1ccccc1", "C1CCCCC1") for bond in "=#"]
    (tmp_path / "smiles.txt").write_text("\n".join(distinct * 2))
    maskwright.prepare(tmp_path / "smiles.txt", tmp_path / "corpus", dedup=True)
    assert texts_of(tmp_path / "corpus") == sorted(distinct)


def test_random_bases_are_not_taken_for_leaked_validation_text(train, run, tmp_path):
    (tmp_path / "dna.fasta").write_text(fasta(["".join(DRAW.choices("AT", k=100)) for _ in range(500)]))
    train(tmp_path / "dna.fasta", steps=1)
    assert not codes(run) & {"duplicates", "leaked-validation"}


def test_a_small_gain_is_learning_on_proteins_but_not_on_words():
    assert not is_stuck("mlm", {"loss": 2.86, "baseline": 2.91, "wrong_context": 2.94})
    assert is_stuck("mlm", {"loss": 2.905, "baseline": 2.91, "wrong_context": 2.92})
    assert is_stuck("mlm", {"loss": 6.86, "baseline": 6.98, "wrong_context": 7.05})


def test_a_classifier_predicts_for_each_sequence_of_a_fasta_file(train, run, tmp_path):
    (tmp_path / "a.fasta").write_text(fasta())
    train(tmp_path / "a.fasta", steps=1)
    rows = "".join(f"{each},{len(each) % 2}\n" for each in PROTEINS)
    (tmp_path / "train.csv").write_text(f"seq,label\n{rows}")
    maskwright.finetune(run, tmp_path / "train.csv", out=tmp_path / "tuned", steps=1)
    answers = maskwright.predict(tmp_path / "tuned", tmp_path / "a.fasta", keep=["id"]).predictions
    assert [answer["id"] for answer in answers] == [f"sp|P{n}|X" for n in range(len(PROTEINS))]
    expected = maskwright.load(tmp_path / "tuned").predict(PROTEINS)
    assert [answer["label"] for answer in answers] == [answer["label"] for answer in expected]
