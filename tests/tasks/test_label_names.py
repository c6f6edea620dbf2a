"""A model is scored on a file that spells or numbers its labels otherwise, or the file is refused."""

import published
import pytest
import transformers
from helpers import documents, shared

import maskwright
from maskwright import InputError

LINES = [line for lines in documents(20, seed=7) for line in lines][:60]
NLI = ["entailment", "neutral", "contradiction"]


def write(path, labels):
    path.write_text("text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in zip(LINES, labels * 60, strict=False)))
    return path


@pytest.fixture
def classifier(corpus, tmp_path):
    """Makes a model whose answers vary."""

    def make(names):
        kind = transformers.AutoModelForSequenceClassification
        return published.save(
            tmp_path / "model", "bert", corpus, kind, id2label=dict(enumerate(names)), initializer_range=1.0
        )

    return make


def answers(model, tmp_path):
    return [each["label"] for each in maskwright.predict(model, write(tmp_path / "new.tsv", [0])).predictions]


@pytest.mark.parametrize(
    ("names", "in_file", "label_map"),
    [
        (["NEGATIVE", "POSITIVE"], [0, 1], None),
        (["NEGATIVE", "POSITIVE"], ["negative", "Positive"], None),
        (["LABEL_0", "LABEL_1"], [0, 1], None),
        (["LABEL_0", "LABEL_1"], ["ham", "spam"], "ham=label_0, spam=LABEL_1"),
        (NLI, [0, 1, 2], None),
        (NLI[::-1], [2, 1, 0], dict(enumerate(NLI))),
    ],
)
def test_a_files_labels_are_matched_with_the_models(names, in_file, label_map, classifier, tmp_path, capsys):
    model = classifier(names)
    given = [names.index(answer) for answer in answers(model, tmp_path)]
    truth = [*range(len(names)), *given[len(names) :]]
    scored = maskwright.evaluate(model, write(tmp_path / "a.tsv", [in_file[at] for at in truth]), label_map=label_map)
    assert scored.metrics["accuracy"] == pytest.approx(sum(a == b for a, b in zip(given, truth, strict=True)) / 60)
    assert f"'{in_file[0]}' as '{names[0]}'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "in_file"),
    [
        (NLI[::-1], [0, 1, 2]),
        (["negative", "neutral", "positive"], [0, 1]),
        (["NEGATIVE", "POSITIVE"], [1, 2]),
        (["LABEL_0", "LABEL_1"], ["ham", "spam"]),
    ],
)
def test_an_unsafe_numbering_is_refused(names, in_file, classifier, tmp_path):
    with pytest.raises(InputError, match="--label-map") as caught:
        maskwright.evaluate(classifier(names), write(tmp_path / "a.tsv", in_file))
    assert caught.value.code == "unknown-label"


def test_a_numbering_that_the_answers_contradict_is_refused(classifier, tmp_path):
    model = classifier(["ham", "spam"])
    swapped = [int(answer == "ham") for answer in answers(model, tmp_path)]
    with pytest.raises(InputError, match="--label-map"):
        maskwright.evaluate(model, write(tmp_path / "a.tsv", swapped))
    assert maskwright.evaluate(model, tmp_path / "a.tsv", label_map="0=spam,1=ham").metrics["accuracy"] == 1


def test_our_own_model_takes_other_spellings_but_no_numbers(trained, run, tmp_path):
    files = write(tmp_path / "a.tsv", ["sea", "land", "sea", "Sea"]), write(tmp_path / "b.tsv", ["SEA", "Land"])
    first = maskwright.finetune(trained, *files, run, steps=1)
    assert maskwright.finetune(trained, *files, run, steps=2).metrics.keys() == first.metrics.keys()
    assert maskwright.evaluate(run, files[1]).classes.keys() == {"sea", "land"}
    with pytest.raises(InputError, match="--label-map"):
        maskwright.evaluate(run, write(tmp_path / "c.tsv", [0, 1]))


def test_a_column_for_each_label_is_trained_on_and_scored(trained, run, tmp_path):
    def flags(name, words):
        rows = [["note", *words], *([line, *(int(word.lower() in line) for word in words)] for line in LINES)]
        (tmp_path / name).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
        return tmp_path / name

    maskwright.finetune(trained, flags("a.tsv", ["old", "baker", "winter"]), out=run, steps=1)
    scored = maskwright.evaluate(run / "model", flags("b.tsv", ["Winter", "Old", "Baker"]))
    supports = {name: scores["support"] for name, scores in scored.classes.items()}
    assert supports == {word: sum(word in line for line in LINES) for word in ("old", "baker", "winter")}
    with pytest.raises(InputError, match="2 labels"):
        maskwright.evaluate(run, flags("c.tsv", ["old", "baker"]))


@pytest.mark.hub
def test_the_published_sst2_model_is_scored_on_sst2(tmp_path):
    (tmp_path / "dev.tsv").write_text("\n".join(shared("glue/SST-2/dev.tsv").read_text().splitlines()[:101]))
    scored = maskwright.evaluate("distilbert/distilbert-base-uncased-finetuned-sst-2-english", tmp_path / "dev.tsv")
    assert scored.metrics["accuracy"] > 0.85
