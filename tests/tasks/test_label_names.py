"""A model is scored on a file that spells or numbers its labels otherwise, or the file is refused."""

import json

import published
import pytest
import transformers
from helpers import documents, shared

import maskwright
from maskwright import InputError

LINES = [line for lines in documents(20, seed=7) for line in lines][:60]
NLI = ["entailment", "neutral", "contradiction"]


def write(path, labels):
    rows = zip(LINES, LINES[::-1], labels * 60, strict=False)
    path.write_text("text1\ttext2\tlabel\n" + "".join(f"{a}\t{b}\t{label}\n" for a, b, label in rows))
    return path


@pytest.fixture
def classifier(corpus, tmp_path):
    """Makes a model whose answers vary."""

    def make(names, kind=transformers.AutoModelForSequenceClassification, **config):
        config |= {"id2label": dict(enumerate(names)), "initializer_range": 1.0}
        return published.save(tmp_path / "model", "bert", corpus, kind, **config)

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
        (["NEGATIVE", "POSITIVE"], [1]),
        (["NEGATIVE", "POSITIVE"], [-1, 0, 1]),
        (["LABEL_0", "LABEL_1"], ["ham", "spam"]),
    ],
)
def test_an_unsafe_numbering_is_refused(names, in_file, classifier, tmp_path):
    with pytest.raises(InputError, match="--label-map") as caught:
        maskwright.evaluate(classifier(names), write(tmp_path / "a.tsv", in_file))
    assert caught.value.code == "unknown-label"
    assert not any(name in caught.value.fix for name in names)


@pytest.mark.parametrize(("in_file", "mark"), [(NLI, "-"), ([0, 1, 2], -1)])
def test_rows_marked_as_unlabelled_are_left_out(in_file, mark, classifier, tmp_path):
    scored = maskwright.evaluate(classifier(NLI), write(tmp_path / "a.tsv", [*in_file * 3, mark]))
    assert scored.examples == 54
    assert "odd-examples" in [finding.code for finding in scored.findings]


@pytest.mark.parametrize(
    ("names", "config"), [(NLI, {}), (["LABEL_0"], {"sbert_ce_default_activation_function": "torch.nn.Identity"})]
)
def test_a_published_model_of_pairs_takes_single_texts_only_by_name(names, config, classifier, tmp_path, capsys):
    model = classifier(names, **config)
    rows = [{"note": line, "label": number % 3} for number, line in enumerate(LINES)]
    for command in (maskwright.evaluate, maskwright.predict):
        with pytest.raises(InputError, match="--pair-column"):
            command(model, rows)
        command(model, rows, text_column="note")
    assert "--text-column note --label-column label" in capsys.readouterr().err


def test_a_published_taggers_tags_are_matched(classifier, tmp_path):
    names = ["O", "B-LOC", "B-PER"]
    model = classifier(names, transformers.AutoModelForTokenClassification)
    given = maskwright.predict(model, [{"tokens": line.split()} for line in LINES]).predictions

    def scored(in_file, **options):
        rows = (
            {"tokens": each["tokens"], "tags": [in_file[names.index(tag)] for tag in each["tags"]]} for each in given
        )
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return maskwright.evaluate(model, tmp_path / "a.jsonl", **options).metrics["f1"]

    assert scored(names) == scored(["O", "B-loc", "B-per"]) == scored([0, 1, 2]) == 1
    assert scored([0, 5, 1], label_map="0=O,5=B-LOC,1=B-PER") == 1
    with pytest.raises(InputError, match="--label-map"):
        scored([0, 5, 1])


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

    maskwright.finetune(trained, flags("a.tsv", ["old", "baker", "winter"]), out=run, steps=1, task="multilabel")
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
