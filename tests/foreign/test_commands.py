"""Other trainers' command lines, as people really write them."""

import ast
import contextlib
import json
import random
import shlex
from pathlib import Path

import pytest
import typer
from helpers import MICRO, SHAPE, Command, events

import maskwright
from maskwright import InputError
from maskwright.cli import app
from maskwright.config.request import make_settings
from maskwright.foreign.commands import shell, tools
from maskwright.tasks import examples, registry
from maskwright.telemetry.log import Log


def case(name):
    return (Path(__file__).parents[1] / f"cases/commands/{name}.cmd").read_text()


def assert_translated(old, parts, named=""):
    result = maskwright.migrate(old)
    new = " ; ".join(map(" ".join, result.commands))
    assert len(result.commands) == 1 + parts.count(" ; "), new
    assert not [part for part in parts.split("|") if f" {part} " not in f" {new} "], new
    assert not [name for name in named.split("|") if name not in " ".join(result.notes)], result.notes
    for words in shell.read([old]).commands:
        invocation = tools.split(words)
        arguments = tools.parse(invocation.arguments, tools.identify(invocation))
        assert not arguments.unknown + arguments.stray


# What the new command must have, and the flags, codes and figures that the notes must name.
CASES = {
    "run-mlm-a": (
        "pretrain hf://datasets/OWNER/some_books|--config shape.json|--tokenizer bert-base-uncased|--seq-len 512|"
        "--batch-size 32|--lr 5e-05|--epochs 25|objective.names=mlm",
        "OWNER|no-warmup",
    ),
    "run-language-modeling": (
        "pretrain posts.txt|--from bert-base-uncased|--valid held.txt|--seq-len 128|--batch-size 8|--lr 5e-5|"
        "--epochs 10|--documents line",
    ),
    "fairseq-train-a": (
        "--recipe roberta|--size base|--batch-size 1024|--lr 0.0005|--warmup 10000|objective.mask_rate=0.2",
        "1,024|--total-num-update",
    ),
    "albert-as-module-a": ("--recipe albert|--config shape.json|--batch-size 4096|--steps 125000",),
    "lamb-phase1": ("--size large|--batch-size 39936|--lr 0.003248",),
    "create-datasets": ("maskwright prepare TEXT",),
    "flags-only": ("--recipe albert|--steps 2000000", "ALBERT"),
    "joined-backslashes-a": ("--out /data/result|--epochs 3",),
    "xlm-reload-model": ("model.heads=16", "--reload_model|--from"),
    "evaluate-only": ("maskwright evaluate MODEL books.tfrecord",),
    "bucket-paths-a": (
        "pretrain gs://example/rows/*.tfrecord|--out gs://example/result|--config example/shape.json",
        "gcsfs|gs://example/shape.json",
    ),
    "command-substitution": ("pretrain notes.txt|--steps 3000", "Write out $(pwd)"),
    "run-glue": (
        "finetune distilbert-base-uncased --train tickets/train.csv --valid tickets/dev.csv|--out out/tickets|"
        "--seq-len 96|--batch-size 16|--lr 4e-5|--epochs 4|--warmup 0|--label-column label|optimizer.weight_decay=0",
        "cut texts at 96",
    ),
    "run-ner": (
        "finetune bert-base-cased --train parts/train.json --valid parts/dev.json|--task tag|--out parts-ner|"
        "--batch-size 24|--lr 3e-5|--epochs 6",
    ),
    "run-qa": (
        "finetune bert-base-uncased --train manuals.json|--task answer|--out qa|--seq-len 320|--batch-size 10|"
        "--lr 2e-5|--epochs 3|stride=208",
        "--doc_stride 96|held out",
    ),
    "xlm-with-comments": ("--out dumped/first|model.width=2048|model.layers=12",),
}


@pytest.mark.parametrize("name", CASES)
def test_commands_shaped_like_public_reports(name):
    assert_translated(case(name), *CASES[name])


def test_another_program_with_the_same_name_is_refused():
    with pytest.raises(InputError, match="8 of 9") as caught:
        maskwright.migrate(case("same-script-name-a"))
    assert caught.value.code == "unknown-tool"


MLM = "python run_mlm.py --model_type roberta --train_file a.txt --do_train --max_steps 10 --learning_rate 1e-4"


@pytest.mark.parametrize(
    "typed",
    [
        MLM.replace(" --", " \\\n  --"),
        MLM.replace(" --", " \\ \r\n  --"),
        MLM.replace(" --", " \\ --"),
        MLM.replace(" --", " ^\n --"),
        MLM.replace(" --", "  # it's a comment\n\n--"),
        MLM.replace("--", "–").replace("roberta", "“roberta”"),
        MLM.replace("run_mlm.py", "-m examples.run_mlm"),
        MLM.replace("run_mlm.py", "-u examples\\run_mlm.py"),
        MLM.replace("max_steps ", "max-steps="),
        f"```sh\n$ {MLM}\n```",
        f"!{MLM} > log.txt 2>&1 &",
        f"{MLM} 2>&1 | tee log.txt",
        "#!/bin/bash\nLR=1e-4  # peak\nexport NAME=a; " + MLM.replace("1e-4", "$LR").replace("a.txt", "${NAME}.txt"),
        shlex.split(MLM.replace(" --", " \\ --")),
    ],
)
def test_how_it_is_typed_does_not_matter(typed):
    assert maskwright.migrate(typed) == maskwright.migrate(MLM)


@pytest.mark.parametrize(
    ("old", "parts", "named"),
    [
        (f"{MLM} --dataset_name acme/books", "pretrain hf://datasets/acme/books", ""),
        (f"{MLM} --dataset_name acme/books --dataset_config_name en", "pretrain hf://datasets/acme/books/en", "en"),
        (f"{MLM} --dataset_name ./books", "pretrain ./books", ""),
        (
            f"{MLM} --validation_file s3a://b/v.txt --output_dir s3://b/o",
            "--valid s3://b/v.txt|--out s3://b/o",
            "s3fs",
        ),
        (
            f"{MLM} --config_name s3://b/m --tokenizer_name s3://b/t",
            "--config b/m/config.json|--tokenizer b/t",
            "s3://b/t",
        ),
        ("run_qa.py --test_file gs://b/t.json --do_predict", "predict MODEL b/t.json", "cannot be at gs://b/t.json"),
        (
            "run_ner.py --data_dir gs://b --output_dir gs://o --do_train --do_predict",
            "--train gs://b/train.txt|schedule.shape=polynomial ; maskwright predict gs://o b/test.txt",
            "cannot be at gs://b/test.txt",
        ),
        (f"{MLM} --output_dir hdfs://host/o", "--out host/o", "hdfs://host/o"),
        (
            "train.py --exp_name a --lgs en --dump_path gs://b --data_path gs://d",
            "gs://d/train.en.pth|--out gs://b/a",
            "",
        ),
        ("create_pretraining_data.py --input_file=gs://b/a.txt --output_file=gs://b/a.tf", "--out gs://b/a-corpus", ""),
    ],
)
def test_addresses_are_kept_where_they_work(old, parts, named):
    assert_translated(old, parts, named)


@pytest.mark.parametrize(
    "output",
    [
        "$(date +%s)",
        "`date +%F`",
        '$(dirname "$(ls 2>/dev/null; true)")',
        "$(basename $(dirname $(realpath $(pwd))))",
        "$(tr '\\n' ')' < a # b)",
        "$((SLURM_PROCID + 1))",
        "$((1 / 0))",
        "${FILE%.*}",
        "${NAME:?is not set}",
        "$UNSET",
        "$1",
    ],
)
def test_what_only_a_shell_knows_is_one_word_and_is_named(output):
    for old in (f"{MLM} --output_dir run-{output} --seed 3", f"X={output}\n{MLM} --output_dir run-$X --seed 3"):
        assert_translated(old, f"--out run-{output}|--seed 3", f"Write out {output} ")


@pytest.mark.parametrize(
    ("script", "value", "named"),
    [
        ("", "${SEED:-7}", "${SEED:-7} is taken as its default, 7"),
        ("SEED=7", "${SEED:-1}", ""),
        ("SEED=", "${SEED:-7}", ""),
        ("B=7", '"${A:-${B}}"', "default, 7"),
        ("A=${B:=7}", "$B", "default, 7"),
        ("N=4; M=$((30 / N))", "$(( ($M + 1) * 2 - 9 ))", ""),
        ('MORE="7 "; FLAGS="--seed $MORE --do_eval"', "1 $FLAGS", ""),
    ],
)
def test_what_the_script_tells_is_filled_in(script, value, named):
    assert_translated(f"{script}\n{MLM} --seed {value}", "--seed 7", named)


@pytest.mark.parametrize(
    ("old", "parts", "named"),
    [
        (f"{MLM} --max_steps `cat n` --warmup_steps $W", "--steps `cat n`|--warmup $W", "Write out `cat n`, $W"),
        (f"{MLM} --max_seq_length $L --warmup_ratio $R", "--seq-len $L|schedule.warmup_share=$R", "$L, $R"),
        (f"{MLM} --per_device_train_batch_size $B --gradient_accumulation_steps 2", "--batch-size $(($B * 2))", "$B"),
        (f"{MLM} --do_train=$TRAIN --do_eval", "maskwright pretrain", "$TRAIN"),
        (MLM.replace("python", "torchrun --nproc_per_node `nproc --all`"), "--batch-size 8", "`nproc --all`, which"),
        ("fairseq-train a --task masked_lm --max-update $N --batch-size $B", "--steps $N|--batch-size $B", "$N, $B"),
        ("train.py --exp_name a --lgs en --epoch_size $N", "eval_every=3125", "$N, which counts as 100000"),
        ("run_pretraining.py --input_file=$(paste -sd, list),b", "pretrain $(paste -sd, list) b", "$(paste"),
    ],
)
def test_a_number_that_is_not_known_stays_in_sight(old, parts, named):
    assert_translated(old, parts, named)


def test_unknown_words_around_the_flags():
    result = maskwright.migrate(f'for n in 1 2; do {MLM.replace("python", "$PYTHON")} --fp16 "$@" --token $KEY; done')
    assert result.commands == maskwright.migrate(MLM).commands
    assert "$@ may hold more arguments, and was not translated." in result.notes
    assert "$KEY" not in "".join(result.notes)


TUNE = "--model_name_or_path m --output_dir out"
TF = "--init_checkpoint=gs://b/cased_L-12_H-768_A-12/bert_model.ckpt --vocab_file=vocab.txt --output_dir=out"


@pytest.mark.parametrize(
    ("old", "parts", "named"),
    [
        (
            f"torchrun --nproc_per_node 2 run_glue.py {TUNE} --task_name MNLI --do_train --do_eval --do_predict "
            "--gradient_accumulation_steps 3 --warmup_ratio 0.06 --max_steps 50 --model_revision v2",
            "finetune m@v2 --train glue-mnli-data --valid glue-mnli-data|--task classify|--seq-len 128|--batch-size 48|"
            "--lr 5e-5|--steps 50|schedule.warmup_share=0.06 ; maskwright predict out glue-mnli-data/test_matched",
            'load_dataset("nyu-mll/glue", "mnli").save_to_disk("glue-mnli-data")',
        ),
        (
            f"run_glue_no_trainer.py {TUNE} --task_name stsb --max_length 64 --num_warmup_steps 9",
            "--valid glue-stsb-data|--task regress|--seq-len 64|--epochs 3|--warmup 9",
            "",
        ),
        (
            f"run_glue.py {TUNE} --model_type bert --task_name mnli-mm --data_dir d --per_gpu_train_batch_size 4 "
            "--do_train --do_eval --do_lower_case --tokenizer_name other",
            "--train d/train.tsv --valid d/dev_mismatched.tsv|--batch-size 4|--label-column gold_label",
            "--tokenizer_name is not translated",
        ),
        (
            f"run_glue.py {TUNE} --train_file a.csv --validation_file b.csv --test_file c.csv --do_eval --do_predict",
            "maskwright evaluate m b.csv --seq-len 128 --label-column label ; maskwright predict m c.csv",
            "--train_file",
        ),
        (
            f"run_ner.py {TUNE} --test_file c.json --text_column_name w --label_column_name t --do_predict",
            "maskwright predict m c.json --text-column w",
            "",
        ),
        (
            f"run_ner_no_trainer.py {TUNE} --dataset_name acme/news --task_name pos --label_all_tokens",
            "--train news-data --valid news-data|--label-column pos_tags|--seq-len 128",
            "--label_all_tokens: not translated",
        ),
        (
            f"run_ner.py {TUNE} --data_dir d --labels l.txt --do_train --do_eval --do_predict",
            "--train d/train.txt --valid d/dev.txt|--seq-len 128|schedule.shape=polynomial ; maskwright predict out "
            "d/test.txt",
            "--labels",
        ),
        (
            f"run_qa_no_trainer.py {TUNE} --train_file a --test_file c --do_predict --version_2_with_negative",
            "finetune m --train a|--seq-len 384|stride=240 ; maskwright predict out c",
            "--version_2_with_negative: not needed",
        ),
        (
            f"run_squad.py {TUNE} --model_type bert --data_dir d --version_2_with_negative --do_train --do_eval",
            "--train d/train-v2.0.json --valid d/dev-v2.0.json|--batch-size 8|--warmup 0|stride=128",
            "",
        ),
        (f"run_squad.py {TUNE} --predict_file b.json --do_eval", "evaluate m b.json --seq-len 384", ""),
        (
            f"run_squad.py {TF} --train_file=a --predict_file=b --do_train=True --do_predict=True --doc_stride=96",
            "finetune google-bert/bert-base-cased --train a --valid b|--seq-len 384|--batch-size 32|--lr 5e-5|"
            "--epochs 3|optimizer.eps=1e-6|schedule.warmup_share=0.1|stride=96 ; maskwright predict out b",
            "published",
        ),
        (
            f"run_squad.py {TF} --predict_file=b --do_train=False --do_predict=True",
            "maskwright predict MODEL b",
            "Convert",
        ),
        (
            "run_classifier.py --task_name=cola --data_dir=d --do_predict=true --init_checkpoint=o/model.ckpt-9",
            "maskwright predict MODEL d/test.tsv|--text-column 2|--no-header|--skip-rows 1",
            "TensorFlow|Replace MODEL",
        ),
        (
            "run_classifier.py --task_name=mine --data_dir=d --do_train --do_eval "
            "--init_checkpoint=uncased_L-4_H-256_A-4/bert_model.ckpt",
            "finetune google/bert_uncased_L-4_H-256_A-4 --train d/train.tsv --valid d/dev.tsv|--seq-len 128",
            "guessed",
        ),
        (
            "run_classifier.py --task_name xnli --data_dir d --do_train --bert_model bert-base-chinese "
            "--train_batch_size 24 --gradient_accumulation_steps 2",
            "finetune bert-base-chinese --train d/multinli/multinli.train.zh.tsv|--batch-size 24",
            "xnli.dev.tsv",
        ),
    ],
)
def test_fine_tuning_scripts(old, parts, named):
    assert_translated(old, parts, named)


def test_a_data_sets_name_stays_text_in_the_note():
    name = """it's "odd"); exit("""
    (note,) = (note for note in maskwright.migrate(["run_qa.py", "--dataset_name", name]).notes if "python" in note)
    (code,) = shlex.split(note.partition("python -c")[2])
    texts = [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]
    assert sorted(texts) == [name, f"{name}-data"]


@pytest.fixture(scope="module")
def parser():
    return typer.main.get_command(app)


QUESTION = {"question": "Who?", "context": "Ann ran.", "answers": {"text": ["Ann"], "answer_start": [0]}}
SQUAD = json.dumps({"data": [QUESTION] * 2})
TAGGED = json.dumps({"w": ["Ann", "ran"], "pos_tags": ["N", "V"], "ner_tags": ["B-PER", "O"]}) + "\n"
FIRST, SECOND = '"Ann ran far', "So she is tired"
SINGLE, PAIR = {"text": FIRST, "pair": None, "label": "1"}, {"text": FIRST, "pair": SECOND, "label": "1"}
IN_FOLDER = f"run_classifier.py {TF} --data_dir=. --task_name="


def rows(layout, header=True):
    """Return a table with the texts at A and B, the label at L, and a header that says nothing."""
    cells = [{"A": FIRST, "B": SECOND, "L": label} for label in "10"]
    lines = [[f"c{n}" for n in range(len(layout))]] * header + [[row.get(c, "7") for c in layout] for row in cells]
    return "".join("\t".join(line) + "\n" for line in lines)


@pytest.mark.parametrize(
    ("old", "content", "first"),
    [
        (case("run-glue"), "text,label\nAnn ran,1\nBob sat,0\n", {"text": "Ann ran", "label": "1"}),
        (case("run-ner") + " --text_column_name w", TAGGED * 2, {"words": ["Ann", "ran"], "tags": ["B-PER", "O"]}),
        (f"run_ner.py {TUNE} --train_file a --text_column_name w --task_name pos", TAGGED * 2, {"tags": ["N", "V"]}),
        (f"run_ner.py {TUNE} --data_dir .", "Ann B-PER\nran O\n\n" * 2, {"tags": ["B-PER", "O"]}),
        (case("run-qa") + " --gradient_checkpointing --save_total_limit 1", SQUAD, {"answers": ["Ann"]}),
        (f"run_squad.py {TUNE} --train_file a.json --save_steps 9", SQUAD, {"answers": ["Ann"]}),
        (f"run_squad.py {TF} --train_file=a.json --save_checkpoints_steps=9", SQUAD, {"answers": ["Ann"]}),
        (IN_FOLDER + "CoLA", rows(".L.A", header=False), SINGLE),
        (IN_FOLDER + "SST-2", rows("AL"), SINGLE),
        (IN_FOLDER + "MRPC", rows("L..AB"), PAIR),
        (IN_FOLDER + "QQP", rows("...ABL"), PAIR),
        (IN_FOLDER + "STS-B", rows(".......ABL"), PAIR),
        (IN_FOLDER + "RTE", rows(".ABL"), PAIR),
        (IN_FOLDER + "XNLI", rows("ABL"), PAIR),
        (IN_FOLDER + "MNLI", rows("AB.L").replace("c0\tc1\tc2\tc3", "sentence1\tsentence2\tlabel1\tgold_label"), PAIR),
    ],
    ids=lambda value: value.split()[-1] if "run_" in value else "",
)
def test_finetune_accepts_the_settings_and_reads_the_same_examples(old, content, first, parser, tmp_path, monkeypatch):
    def read_and_stop(request):
        file = examples.inspect_file(request.settings, "train", Log())
        settings = make_settings(registry.infer_settings(file, request.settings), request.given)
        items = list(registry.task_class(settings.task).read(file, settings))
        assert len(items) == 2
        assert {name: getattr(items[0], name) for name in first} == first
        raise StopIteration

    monkeypatch.setattr("maskwright.api.finetune.launch", read_and_stop)
    monkeypatch.chdir(tmp_path)
    (command,) = maskwright.migrate(old).commands
    train = Path(command[command.index("--train") + 1])
    train.parent.mkdir(exist_ok=True)
    train.write_text(content)
    with pytest.raises(StopIteration):
        parser.main(command[1:], standalone_mode=False)


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc_per_node 4",
        "accelerate launch --num_processes=4",
        "deepspeed --num_gpus=4",
        "python xla_spawn.py --num_cores 4",
        "CUDA_VISIBLE_DEVICES=0,1,2,3 nice -n 10 python",
        "export NGPU=4; python -m torch.distributed.launch --nproc_per_node=$NGPU",
        "#SBATCH --ntasks=4\nsrun python",
    ],
)
def test_wrappers_give_the_number_of_devices(launcher):
    flags = " --per_device_train_batch_size 16 --gradient_accumulation_steps 2"
    assert_translated(MLM.replace("python", launcher) + flags, "--batch-size 128")


@pytest.mark.parametrize(
    "old",
    [
        "python run_clm.py --model_name_or_path gpt2 --train_file a.txt --do_train --output_dir out",
        # This shares nearly all its flags with run_mlm.py and run_glue.py.
        case("run-glue").replace("run_glue", "run_swag"),
        "python run_language_modeling.py --model_type gpt2 --train_data_file a.txt --do_train",
        "python run_pretraining.py --data-dir data --model-name electra_small",
        "python train.py --batch_size 32 --dropout 0.1",
        "fairseq-train data --arch transformer --max-tokens 4096",
        "ls -l",
        "",
    ],
)
def test_other_tools_are_refused(old):
    with pytest.raises(InputError) as caught:
        maskwright.migrate(old)
    assert caught.value.code == "unknown-tool"


def test_a_script_of_several_commands():
    result = maskwright.migrate(
        "cd bert && python create_pretraining_data.py --input_file=a.txt --output_file=a.tf\n"
        "python my_copy.py --input_file=a.tf --max_predictions_per_seq=20 --do_train"
    )
    assert [command[1] for command in result.commands] == ["prepare", "pretrain"]
    assert any("cd bert" in note for note in result.notes)


BASES = {
    "BERT": "run_pretraining.py --bert_config_file c.json --do_train",
    "ALBERT": "run_pretraining.py --albert_config_file c.json --keep_checkpoint_max 3 --num_train_steps 9",
    "XLM": "train.py --exp_name a --lgs en",
    "Transformers": "run_mlm.py --do_train",
    "fairseq": "fairseq-train data --task masked_lm --max-update 99",
    "Transformers GLUE": "run_glue.py --do_train",
    "Transformers NER": "run_ner.py --do_train",
    "Transformers QA": "run_qa.py --do_train",
    "Transformers SQuAD": "run_squad.py --model_type bert --do_train",
    "BERT classifier": "run_classifier.py --do_train",
    "BERT SQuAD": "run_squad.py --vocab_file v --do_train",
}


@pytest.mark.parametrize("name", BASES)
def test_every_flag_changes_the_command_or_is_named_in_a_note(name):
    (tool,) = (tool for tool in tools.all_tools() if tool.name == name)
    before = maskwright.migrate(BASES[name])
    # These switch nothing unless they are true, or are only a limit that another flag sets lower.
    inert = {"do_train", "do_eval", "do_predict", "mlm", "eval_only", "line_by_line", "gelu_activation"}
    inert |= {"max_epoch", "max_tokens"}
    for flag in sorted({*tool.known} - {*tool.positional, *inert}):
        with contextlib.suppress(InputError):
            after = maskwright.migrate(f"{BASES[name]} --{flag}=17")
            spellings = (flag, tool.aliases.get(flag, flag), flag.replace("_", "-"))
            is_named = any(f"--{spelling}" in note for note in after.notes for spelling in spellings)
            assert after.commands != before.commands or is_named, flag


@pytest.mark.parametrize("old", [f"{MLM} --warmup_ratio 0.1", "fairseq-train a.txt --task masked_lm --lr 1e-4"])
def test_the_new_command_runs(old, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(text.read_text())
    (command,) = maskwright.migrate(old).commands
    smaller = [f"--{key.replace('_', '-')}={value}" for key, value in SHAPE.items()]
    smaller += [f"--set={key}={value}" for key, value in MICRO.items()]
    Command(*command[1:], *smaller, "--steps", 2).ends(0)
    assert len(events(tmp_path / command[command.index("--out") + 1], "step")) == 2


def test_variables_cannot_fill_the_memory():
    with pytest.raises(InputError, match="100,000"):
        maskwright.migrate("A=xx\n" + "A=$A$A\n" * 60 + MLM)


def test_cut_and_shuffled_commands_never_break_it():
    draw = random.Random(0)
    rubbish = ["'", '"', "\\", "#", "\n", ";", "$X", "nan", "inf", "-1", "0", "=", "-m", "|", ">"]
    translated = 0
    for _ in range(500):
        tool = draw.choice(tools.all_tools())
        words = [word for flag in draw.sample(tool.known, min(4, len(tool.known))) for word in (f"--{flag}", "2")]
        words[draw.randrange(len(words))] = draw.choice(rubbish)
        with contextlib.suppress(InputError):
            notes = maskwright.migrate(" ".join([BASES.get(tool.name, tool.example), *words])).notes
            translated += 1
            assert "\n" not in "".join(notes)
    assert translated > 200
