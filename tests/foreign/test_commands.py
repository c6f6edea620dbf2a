"""Other trainers' command lines, as people really write them."""

import contextlib
import random
import shlex
from pathlib import Path

import pytest
from helpers import MICRO, SHAPE, Command, events

import maskwright
from maskwright import InputError
from maskwright.foreign.commands import shell, tools


def case(name):
    return (Path(__file__).parents[1] / f"cases/commands/{name}.cmd").read_text()


def assert_translated(old, parts, named=""):
    result = maskwright.migrate(old)
    (command,) = result.commands
    assert not [part for part in parts.split("|") if f" {part} " not in f" {' '.join(command)} "], command
    assert not [name for name in named.split("|") if name not in " ".join(result.notes)], result.notes
    for words in shell.commands([old]):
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
    "command-substitution": ("pretrain notes.txt|--steps 3000", "$(pwd)"),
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


@pytest.mark.parametrize("output", ["$(date +%s)", "`date +%F`", '$(dirname "$(ls 2>/dev/null; true)")'])
def test_another_commands_output_is_one_word_and_is_named(output):
    for old in (f"{MLM} --output_dir run-{output} --seed 3", f"X={output}\n{MLM} --output_dir run-$X --seed 3"):
        assert_translated(old, f"--out run-{output}|--seed 3", output)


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
        # These share nearly all their flags with run_mlm.py, and must not become `pretrain`.
        *(case(name) for name in ("run-glue", "run-ner", "run-qa")),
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
}


@pytest.mark.parametrize("name", BASES)
def test_every_flag_changes_the_command_or_is_named_in_a_note(name):
    (tool,) = (tool for tool in tools.all_tools() if tool.name == name)
    before = maskwright.migrate(BASES[name])
    # These switch nothing unless they are true, or are only a limit that another flag sets lower.
    inert = {"do_train", "do_eval", "mlm", "eval_only", "line_by_line", "gelu_activation", "max_epoch", "max_tokens"}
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
