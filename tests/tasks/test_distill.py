"""`distill` on tiny teachers that have learned made-up tasks."""

import json
import os
import shutil
import signal
from functools import partial
from itertools import pairwise

import faults
import numpy as np
import published
import pytest
import simulated_device
import transformers
from helpers import Command, all_end, codes, documents, events, horovod, losses, private_network, weights

import maskwright
from maskwright import InputError, extras
from maskwright.planning.distill import student
from maskwright.planning.distill.teacher import Teacher

LINES = list(dict.fromkeys(line for lines in documents(130, seed=3) for line in lines))
NEW_LINES = [line for lines in documents(20, seed=4) for line in lines]
TAGS = dict.fromkeys(["baker", "sailor", "pilot"], "B-who")
SHAPE = {"model.layers": 2, "model.ffn_width": 32}
FLAGS = [word for key, value in SHAPE.items() for word in ("--set", f"{key}={value}")] + ["--set", "variants=1"]
FILES = {
    "classify": ("classes.tsv", "text\tlabel\n", lambda line: f"{line}\t{line.split()[2]}\n"),
    "regress": ("scores.tsv", "text\tscore\n", lambda line: f"{line}\t{1000.5 + 100 * len(line.split()[2])}\n"),
    "multilabel": ("flags.jsonl", "", lambda line: json.dumps({"text": line, "labels": line.split()[1:3]}) + "\n"),
    "tag": ("tags.conll", "", lambda line: "".join(f"{word} {TAGS.get(word, 'O')}\n" for word in line.split()) + "\n"),
    "embed": ("pairs.tsv", "query\tpositive\n", lambda line: f"{line[4:30]}\t{line}\n"),
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    for name, header, row in FILES.values():
        (folder / name).write_text(header + "".join(map(row, LINES)))
    (folder / "lines.txt").write_text("\n".join(LINES))
    return folder


@pytest.fixture(scope="module")
def tuned(folder, corpus):
    """Returns a teacher of three layers, and its training file. Tests must change neither."""

    def call(task="classify", kind="bert"):
        run, file = folder / f"{kind}-{task}", folder / FILES[task][0]
        if not run.exists():
            layers = {"n_layers" if kind == "distilbert" else "num_hidden_layers": 3}
            start = published.save(folder / kind, kind, corpus, **layers)
            maskwright.finetune(start, file, out=run, task=task, steps=40, lr=3e-3, set={"model.dropout": 0})
        return run, file

    return call


@pytest.fixture
def distill(run, monkeypatch):
    """Without int8, whose export takes most of a tiny run."""
    monkeypatch.setitem(extras._MODULES, "onnx", ["no_such_module"])

    def call(teacher, train, valid=None, out=run, set=None, **options):
        settings = SHAPE | {"variants": 1} | (set or {})
        return maskwright.distill(teacher, train, valid, out, set=settings, **{"steps": 3, "lr": 5e-3} | options)

    return call


@pytest.mark.parametrize("task", FILES)
@pytest.mark.parametrize("has_labels", [True, False])
def test_a_student_learns_to_answer_as_its_teacher(task, has_labels, tuned, distill, folder, run):
    teacher, file = tuned(task)
    result = distill(teacher, file if has_labels else folder / "lines.txt", steps=80)
    models = result.tradeoff.models
    ours, theirs = (maskwright.load(each) for each in (run, teacher))
    answers = [
        model.run(model.codec, model.codec.encode(list(map(model.codec.item, NEW_LINES)))) for model in (ours, theirs)
    ]
    assert ours.codec.agreement(*answers) > 0.9
    assert models["student"]["agreement"] > 0.9
    assert models["student"]["megabytes"] < models["teacher"]["megabytes"]
    assert np.mean(losses(run)[-5:]) < 0.6 * losses(run)[0]
    assert result.references.keys() == {"teacher", "tfidf"}
    assert ("teacher's answers count as right" in result.verdict) != has_labels
    if has_labels:
        metric = result.tradeoff.metric
        of_teacher = events(teacher, "eval")
        assert result.references["teacher"][metric] == models["teacher"]["score"]
        assert models["teacher"]["score"] in [pytest.approx(each["metrics"][metric], abs=0.02) for each in of_teacher]
        assert models["student"]["score"] == pytest.approx(result.metrics[metric], abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "modernbert", "xlm-roberta", "deberta-v2"])
def test_a_published_teachers_student_answers_alike_in_transformers(kind, tuned, distill, run, tmp_path, monkeypatch):
    monkeypatch.setattr(student, "_WORTH_TRIMMING", 0)
    teacher, file = tuned(kind=kind)
    elsewhere = shutil.copytree(teacher / "model", tmp_path / "published")
    config = json.loads((elsewhere / "config.json").read_text())
    (elsewhere / "config.json").write_text(json.dumps({key: config[key] for key in config if key != "maskwright"}))
    few_words = tmp_path / "few.txt"
    few_words.write_text("\n".join([line for line in LINES if "baker" in line] * 12))
    distill(elsewhere, few_words, file, set={"model.ffn_width": None} if kind == "deberta-v2" else {})
    stock = transformers.pipeline("text-classification", str(run / "model"))
    assert (stock.model.config.vocab_size < config["vocab_size"]) == (kind != "deberta-v2")
    assert (
        stock.model.config.num_hidden_layers == transformers.AutoConfig.from_pretrained(elsewhere).num_hidden_layers - 1
    )
    for ours, theirs in zip(maskwright.load(run).predict(NEW_LINES), stock(NEW_LINES), strict=True):
        assert ours == {"label": theirs["label"], "score": pytest.approx(theirs["score"], abs=1e-3)}


def test_a_tagger_tags_as_many_words_as_its_teacher_however_little_it_has_learned(tuned, distill, run):
    teacher, file = tuned("tag")
    distill(
        teacher,
        file,
        steps=1,
        lr=1e-9,
        set={"model.layers": 1, "model.ffn_width": 8, "variants": 0, "ordered_tags": False},
    )
    ours, theirs = (
        sum(tag != "O" for answer in maskwright.load(each).predict(LINES) for tag in answer["tags"])
        for each in (run, teacher)
    )
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize("task", ["classify", "regress", "tag", "embed"])
def test_a_student_with_all_its_teachers_parts_starts_with_no_loss(task, tuned, distill, run, monkeypatch):
    """So the stored outputs, the trimmed ids and the packed rows all belong together."""
    monkeypatch.setattr(student, "_WORTH_TRIMMING", 0)
    distill(*tuned(task), steps=1, set={"model.layers": 3, "model.ffn_width": 64})
    assert losses(run)[0] < 1e-3


def test_the_result_the_report_and_the_cards_have_one_table(tuned, run, tmp_path):
    teacher, file = tuned()
    command = ["distill", teacher, "--train", file, "--out", run, "--steps", 60, "--lr", 5e-3, *FLAGS]
    assert 'pip install "onnx' in Command(*command, before=faults.without_extras).ends(0).stderr
    printed = Command(*command).ends(0).stdout
    shutil.rmtree(run / "transfer")
    result = Command(*command, "--json").ends(0).json
    assert len(events(run, "tradeoff")) == 2 and not (run / "transfer" / "train.outputs").stat().st_size
    models = result["tradeoff"]["models"]
    assert list(models) == ["teacher", "student", "int8"]
    maskwright.export(run, tmp_path / "shipped", int8=True)
    cards = (each / "README.md" for each in (run / "model", run / "int8", tmp_path / "shipped"))
    for page in (printed, *(path.read_text() for path in (run / "report.html", *cards))):
        assert "TF-IDF" in page and " trade: the student is" in page
        assert all(f"{model['texts_per_second']:,.0f}" in page for model in models.values())
    assert (maskwright.load(run).backend, maskwright.load(result["int8"]).backend) == ("torch", "onnx")
    assert maskwright.status(run).verdict == result["verdict"]

    Command(*command, "--steps", 61, before=faults.without_extras).ends(0)
    assert not (run / "int8").exists()  # it would be of the shorter run
    assert list(events(run, "tradeoff")[-1]["models"]) == ["teacher", "student"]


def test_a_stopped_run_resumes_exactly_and_only_damage_makes_the_teacher_run_again(tuned, distill, run, tmp_path):
    teacher, file = tuned()
    command = ["distill", teacher, "--train", file, "--steps", 12, "--lr", 5e-3, "--device", "cpu", *FLAGS]
    distill(teacher, file, out=tmp_path / "straight", steps=12, device="cpu")

    def passes():
        return sum(event["name"].startswith("running the teacher") for event in events(run, "stage"))

    Command(*command, "--out", run, before=partial(faults.signal_at, 4, signal.SIGTERM)).ends(75)
    Command(*command, "--out", run, before=partial(faults.signal_at, 8, signal.SIGTERM)).ends(75)
    assert passes() == 2
    with (run / "transfer" / "train.outputs").open("r+b") as outputs:
        outputs.write(b"damage")
    distill(teacher, file, steps=12, device="cpu")
    assert passes() == 3
    assert weights(run) == weights(tmp_path / "straight")


def test_a_stopped_teacher_goes_on_where_it_was(tuned, distill, run, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.planning.distill.teacher._CHUNK_TOKENS", 2000)
    outputs, seen = Teacher._outputs, []

    def counted(*arguments, most=10**9):
        seen.extend(arguments[-1])
        if len(seen) > most:
            raise maskwright.Stopped("stopped", "", "")
        return outputs(*arguments)

    monkeypatch.setattr(Teacher, "_outputs", counted)
    distill(*tuned(), out=tmp_path / "straight")
    whole = len(seen)
    seen.clear()
    monkeypatch.setattr(Teacher, "_outputs", lambda *arguments: counted(*arguments, most=0.8 * whole))
    with pytest.raises(maskwright.Stopped):
        distill(*tuned())
    with (run / "transfer" / "train.outputs").open("ab") as file:
        file.write(b"half a chunk")
    seen.clear()
    monkeypatch.setattr(Teacher, "_outputs", counted)
    distill(*tuned())
    assert 0 < len(seen) < whole / 2
    assert losses(run) == pytest.approx(losses(tmp_path / "straight"))


def test_changed_texts_or_another_teacher_are_refused_and_nothing_is_lost(tuned, distill, run, tmp_path):
    teacher, file = tuned()
    own = shutil.copytree(teacher / "model", tmp_path / "teacher")
    (more := tmp_path / "more.txt").write_text("\n".join(NEW_LINES))
    distill(own, file, unlabelled=more)
    stored = (run / "transfer" / "train.outputs").read_bytes()
    more.write_text("\n".join(NEW_LINES[1:]))
    with pytest.raises(InputError, match="one of those has changed"):
        distill(own, file, unlabelled=more, steps=5)
    more.write_text("\n".join(NEW_LINES))
    shutil.copy(
        distill(
            teacher, file, out=tmp_path / "other", set={"model.layers": 3, "model.ffn_width": 64}, steps=80, lr=1e-2
        ).model
        + "/model.safetensors",
        own,
    )
    with pytest.raises(InputError, match="one of those has changed"):
        distill(own, file, unlabelled=more, steps=5)
    assert (run / "transfer" / "train.outputs").read_bytes() == stored


def test_unlabelled_text_in_any_form_is_added_but_never_the_validation_texts(tuned, distill, run, tmp_path):
    teacher, file = tuned()
    new = [line for line in dict.fromkeys(NEW_LINES) if line not in LINES]
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("\n\n".join([*new[:10], *(line.upper() for line in LINES)]))
    (tmp_path / "texts" / "b.csv").write_text(
        "id;Body\n" + "".join(f"{at};{line}\n" for at, line in enumerate(new[10:30]))
    )
    (tmp_path / "c.jsonl").write_text("".join(json.dumps({"text": line, "label": "?"}) + "\n" for line in new[30:]))
    distill(teacher, file, text_column="text", unlabelled=[tmp_path / "texts", tmp_path / "*.jsonl"])
    distill(teacher, file, out=tmp_path / "from-memory", unlabelled=new)
    for each in (run, tmp_path / "from-memory"):
        corpus = events(each, "start")[0]["corpus"]
        assert corpus["examples"] == len(LINES) - corpus["validation_examples"] + len(new)


def test_a_teacher_that_has_seen_the_whole_file_is_scored_on_its_own_validation_file(tuned, distill, folder, run):
    _, file = tuned()
    (valid := run.with_name("valid.tsv")).write_text(
        FILES["classify"][1] + "".join(map(FILES["classify"][2], NEW_LINES))
    )
    teacher = maskwright.finetune(folder / "bert", file, valid, run.with_name("teacher"), steps=1)
    assert distill(teacher.out, file).references["teacher"] == pytest.approx(teacher.metrics)
    assert distill(teacher.out, file, steps=4).tradeoff.examples == len(NEW_LINES)
    note = [
        found
        for found in distill(teacher.model, file, out=run.with_name("b")).findings
        if found.code == "flattered-teacher"
    ]
    assert note and "--valid" in note[0].fix


def test_a_head_that_has_seen_the_held_out_labels_flatters_neither_model(tuned, distill, folder, tmp_path):
    (noise := tmp_path / "noise.tsv").write_text(
        "text\tlabel\n" + "".join(f"{line}\t{at % 5}x\n" for at, line in enumerate(LINES[:100]))
    )
    tuned()
    teacher = maskwright.finetune(folder / "bert", noise, out=tmp_path / "teacher", steps=1, set={"calibrate": False})
    assert "refitted" in teacher.verdict
    whole = {"model.layers": 3, "model.ffn_width": 64, "calibrate": False}
    result = distill(teacher.out, noise, steps=1, lr=1e-9, set=whole)
    as_scored = events(tmp_path / "teacher", "eval")[teacher.exported_step]
    assert result.loss == pytest.approx(as_scored["loss"], rel=1e-4)
    assert result.metrics == result.references["teacher"] == pytest.approx(teacher.metrics)
    assert result.tradeoff.models["student"]["agreement"] == 1
    ours, theirs = (
        [each["score"] for each in maskwright.load(run).predict(LINES)] for run in (result.out, teacher.out)
    )
    assert "refitted" in result.verdict and ours == pytest.approx(theirs, abs=0.01)


def test_a_student_reads_what_its_published_teacher_does_and_keeps_its_activation(
    tuned, distill, corpus, run, tmp_path
):
    activation = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    kind = transformers.AutoModelForSequenceClassification
    teacher = published.save(tmp_path / "teacher", "bert", corpus, kind, num_hidden_layers=3, **activation)
    (file := tmp_path / "numbers.csv").write_text(
        "a,b,y\n" + "".join(f"{line},{line[::-1]},{at % 2}\n" for at, line in enumerate(LINES))
    )
    distill(teacher, file, text_column="a")
    assert distill(teacher, file, steps=4).step == 4
    assert maskwright.evaluate(run / "model", file).examples == len(LINES)
    assert activation.items() <= json.loads((run / "model" / "config.json").read_text()).items()


def test_a_runs_settings_repeat_it_and_a_dry_run_leaves_nothing(tuned, distill, folder, run, tmp_path):
    teacher, file = tuned()
    assert distill(tuned("embed")[0], folder / "lines.txt", dry_run=True).plan["total_steps"] == 3
    assert not run.exists()
    file = folder / "lines.txt"
    distill(teacher, file)
    for _ in range(2):
        maskwright.distill(teacher, file, out=tmp_path / "again", config=run / "config.yaml")
    assert losses(tmp_path / "again") == pytest.approx(losses(run))
    assert (tmp_path / "again/model/config.json").read_text() == (run / "model/config.json").read_text()
    distill(teacher, file, out=tmp_path / "cut", seq_len=8)
    assert distill(teacher, file, out=tmp_path / "cut", steps=4).step == 4
    assert maskwright.load(tmp_path / "cut").codec.settings.seq_len == 8


@pytest.mark.parametrize(("speedup", "shape"), [(1.15, (3, 16)), (2, (1, 64)), (None, (1, 8))])
def test_the_shape_is_the_largest_that_the_timings_allow(speedup, shape, tuned, distill, monkeypatch):
    def seconds(predictors, *_, **__):
        return {key: 1.0 if key == 0 else 10 + key.layers * (64 + key.ffn_width / 3) for key in predictors}

    monkeypatch.setattr("maskwright.inference.tradeoff.seconds_for_each_text", seconds)
    chosen = []
    monkeypatch.setattr(student, "vocabulary_for", lambda cut, *_: chosen.append(cut.config) or cut.vocabulary)
    distill(*tuned(), speedup=speedup, dry_run=True, set=dict.fromkeys(SHAPE))
    assert (chosen[0].layers, chosen[0].ffn_width) == shape


@pytest.mark.parametrize(
    ("processor", "task", "speedup"), [("AVX2", "classify", 5.5), ("AVX2", "tag", 4), ("SVE256", "classify", 4)]
)
def test_a_classifier_makes_up_for_a_processor_with_weak_int8(processor, task, speedup, tuned, distill, monkeypatch):
    def seconds(predictors, *_, **__):
        return {key: 1.0 if key == 0 else key.layers * key.ffn_width for key in predictors}

    teacher_and_file = tuned(task)
    monkeypatch.setattr("maskwright.inference.tradeoff.seconds_for_each_text", seconds)
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: processor)
    choices = []
    monkeypatch.setattr(student, "describe", lambda _, choice, __: choices.append(choice) or "")
    distill(*teacher_and_file, dry_run=True, set=dict.fromkeys(SHAPE))
    assert choices[0].speedup == speedup <= choices[0].expected


def test_what_cannot_be_distilled_is_refused_before_any_training(tuned, distill, trained, table, folder, run, tmp_path):
    teacher, file = tuned()
    one_layer = maskwright.finetune(trained, table, out=tmp_path / "one", steps=1).out
    answers = published.save(
        tmp_path / "answers", "bert", trained.with_name("corpus"), transformers.AutoModelForQuestionAnswering
    )
    labels = maskwright.load(teacher).labels
    shifted = dict(pairwise([*labels, labels[0]]))
    (permuted := tmp_path / "permuted.tsv").write_text(
        "text\tlabel\n" + "".join(f"{line}\t{shifted[line.split()[2]]}\n" for line in LINES)
    )
    (empty := tmp_path / "empty.csv").write_text("id,text\n" + "".join(f"{at},\n" for at in range(40)))
    cases = [
        ((trained, file), {}, "has not been fine-tuned"),
        ((one_layer, table), {}, "has one layer"),
        ((answers, file), {}, "is answer, which cannot be distilled"),
        ((teacher, file), {"speedup": 100, "set": dict.fromkeys(SHAPE)}, r"100 cannot be had.* is about \d\.\d times"),
        ((teacher, file), {"speedup": 1}, "greater than 1"),
        ((teacher, file), {"set": {"model.layers": 4}}, "from 1 to 3"),
        ((teacher, file), {"set": {"model.width": 16}}, "shape comes from"),
        ((teacher, file), {"set": {"task": "tag"}}, "teacher's is classify"),
        ((teacher, file), {"set": {"fit_head": True}}, "it is for fine-tuning"),
        ((teacher, table), {}, "line 3 has the label 'False', which is none of the model's"),
        ((teacher, empty), {}, "holds no examples"),
        ((teacher, permuted), {}, "look permuted"),
        ((teacher, file), {"unlabelled": tmp_path / "absent.txt"}, "does not exist"),
    ]
    for arguments, options, message in cases:
        with pytest.raises(InputError, match=message):
            distill(*arguments, **options)
        assert not run.exists()
    mended = distill(teacher, permuted, label_map=",".join(f"{theirs}={ours}" for ours, theirs in shifted.items()))
    assert mended.references["teacher"]["accuracy"] > 0.9
    with pytest.raises(InputError, match="`finetune` did not start"):
        maskwright.finetune(teacher, file, out=run)
    with pytest.raises(InputError, match="it is for distilling"):
        maskwright.finetune(teacher, file, out=tmp_path / "tuned", set={"speedup": 2})


@pytest.mark.parametrize("name", ["transfer/train.tokens", "transfer/valid.json", "int8/model_int8.onnx"])
def test_nobody_elses_file_is_overwritten(name, tuned, distill, run):
    (run / name).parent.mkdir(parents=True)
    (run / name).write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        distill(*tuned())
    assert (run / name).read_text() == "mine"


@private_network
@pytest.mark.parametrize("folders", [1, 2])
def test_ranks_share_the_teachers_work_and_train_as_one_process_does(folders, tuned, distill, tmp_path, monkeypatch):
    teacher, file = tuned("tag")
    command = ["distill", teacher, "--train", file, "--out", "run", "--steps", 3, "--lr", 5e-3, *FLAGS]
    places = [tmp_path / str(rank % folders) for rank in range(2)]
    for place in places:
        place.mkdir(exist_ok=True)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29870 + folders}
    before = [partial(faults.all_of, faults.without_extras, partial(os.chdir, place)) for place in places]
    all_end([Command(*command, env=horovod(rank, 2) | address, before=before[rank]) for rank in range(2)], 0)
    distill(teacher, file, out=tmp_path / "alone")
    assert losses(places[0] / "run") == pytest.approx(losses(tmp_path / "alone"), rel=1e-3)


@pytest.mark.parametrize("task", ["classify", "tag", "embed"])
def test_its_steps_are_graphed_on_a_device(task, tuned, run, tmp_path):
    teacher, file = tuned(task)
    before = partial(faults.all_of, faults.without_extras, partial(simulated_device.install, tmp_path / "faults.txt"))
    Command("distill", teacher, "--train", file, "--out", run, "--steps", 3, *FLAGS, before=before).ends(0)
    assert not (tmp_path / "faults.txt").read_text()
    assert "Each step is one CUDA graph" in " ".join(events(run, "plan")[0]["execution"])
    assert "slow-path" not in codes(run)
