"""The original tools' commands and files."""

import os
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from helpers import FLAGS, Command, codes, documents, events, shared

import maskwright
from maskwright import InputError
from maskwright.config.request import gather, make_settings
from maskwright.data.corpus.store import open_corpus
from maskwright.data.tokenizer import load as tokenizer_load

STORIES = {
    "silent": """python run_pretraining.py --albert_config_file=model_configs/base/config.json --do_train
        --input_files=albert/* --meta_data_file_path=meta_data --output_dir=model_checkpoint/ --strategy_type=mirror
        --train_batch_size=8 --num_train_epochs=3""",
    "tpu": """python run_pretraining.py --num_train_steps 2000000 --num_warmup_steps 12500
        --save_checkpoints_steps 50000
        --keep_checkpoint_max 1000 --iterations_per_loop 4000 --learning_rate 0.00022 --max_seq_length 512
        --max_predictions_per_seq 77""",
    "deadlock": "bash scripts/run_pretraining_lamb.sh 312 40 8 8.12e-4 5e-4 bf16 false 4 810 81 2600 100 32 96 large",
    "laptop": """python3 finetune_on_pregenerated_sstphrase.py --pregenerated_data training_sstphrase
        --bert_model bert-base-uncased --do_lower_case --output_dir results/sstphrase_pretrain --epochs 3""",
    "plateau": """srun --gres=gpu:8 --ntasks=8 --ntasks-per-node=8 --cpus-per-task=3 python train.py --exp_name xlm_en
        --dump_path ./dumped --data_path ./data/processed/XLM_en/30k/ --lgs 'en' --clm_steps '' --mlm_steps 'en'
        --emb_dim 2048 --n_layers 8 --n_heads 16 --dropout 0.1 --attention_dropout 0.1 --gelu_activation true
        --batch_size 8 --bptt 256 --optimizer adam,lr=0.0001 --epoch_size 300000 --max_epoch 100000
        --validation_metrics _valid_en_mlm_ppl --stopping_criterion _valid_en_mlm_ppl,25 --fp16 false
        --word_mask_keep_rand '0.8,0.1,0.1' --word_pred '0.15'""",
}


def save_xlm_data(path, sentences, **options):
    """As XLM's preprocess.py writes it."""
    modules = {name: types.ModuleType(name) for name in ("xlm", "xlm.data", "xlm.data.dictionary")}
    modules["xlm.data.dictionary"].Dictionary = kind = type("Dictionary", (), {"__module__": "xlm.data.dictionary"})
    split = [sentence.replace("ing", "@@ ing").split() for sentence in sentences]
    words = ["<s>", "</s>", "<pad>", "<unk>", *sorted({word for sentence in split for word in sentence})]
    dictionary = kind()
    dictionary.id2word, dictionary.word2id = dict(enumerate(words)), {word: index for index, word in enumerate(words)}
    ends = np.cumsum([len(sentence) + 1 for sentence in split])
    content = {
        "dico": dictionary,
        "sentences": np.uint16([dictionary.word2id[word] for sentence in split for word in [*sentence, "</s>"]]),
        "positions": np.int64([[0, *ends[:-1]], ends - 1]).T,
        "unk_words": {},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        torch.save(content, path, pickle_protocol=4, **options)


SENTENCES = [line for lines in documents(60) for line in lines]


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("silent", "albert/* --recipe albert|--batch-size 8|--epochs 3|--config model_configs/base/config.json"),
        (
            "tpu",
            "--recipe albert|--steps 2000000|--warmup 12500|--lr 0.00022|--seq-len 512|objective.max_predictions=77",
        ),
        (
            "deadlock",
            '--size large|--batch-size 39936|--lr 0.003248|--steps 3016|"share": 676, "seq_len": 512|15360',
        ),
        ("laptop", "--recipe sentibert|--from google-bert/bert-base-uncased|--epochs 3|--lr 2e-5"),
        ("plateau", "srun --gres=gpu:8 --ntasks=8|--batch-size 64|--warmup 0|model.width=2048|names=mlm |patience=26"),
    ],
)
def test_the_five_stories_migrate_and_run(story, expected, text, train, tmp_path, monkeypatch):
    result = Command("migrate", "--json", "--", *shlex.split(STORIES[story])).ends(0).json
    (command,) = result["commands"]
    assert all(part in " ".join(command) for part in expected.split("|")), command
    assert not [note for note in result["notes"] if "not translated" in note]

    monkeypatch.chdir(tmp_path)
    for name in ("TEXT", "albert/part.txt", "training_sstphrase/train.txt", "model_configs/base/config.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text.read_text())
    Path("model_configs/base/config.json").write_text('{"hidden_size": 768, "embedding_size": 16, "vocab_size": 500}')
    Path("training_sstphrase/train.txt").write_text(
        "".join(f"(3 (2 {s.split()[1]}) (1 {s.split()[4]}))\n" for s in SENTENCES)
    )
    for split in ("train", "valid"):
        save_xlm_data(Path(f"data/processed/XLM_en/30k/{split}.en.pth"), SENTENCES[:: 1 if split == "train" else 9])
    arguments = command[command.index("maskwright") + 1 :]
    smaller = [*FLAGS, "--epochs", 0.02] if "--epochs" in arguments else [*FLAGS, "--steps", 4]
    if story == "laptop":
        smaller += ["--from", train(out=tmp_path / "bert", recipe="bert", steps=1).model]
    if story == "deadlock":
        arguments = [word.replace("15360", "2") for word in arguments]
    Command(*arguments, *smaller).ends(0)
    run = Path(arguments[arguments.index("--out") + 1])
    assert events(run, "step")
    assert ("no-warmup" in codes(run)) == ("no-warmup" in " ".join(result["notes"])) == (story == "plateau")


@pytest.mark.parametrize(
    "launcher",
    ["srun -N 4 --ntasks-per-node=8 python", "python -m torch.distributed.launch --nnodes=4 --nproc_per_node=8"],
)
def test_a_batch_per_device_counts_every_node(launcher):
    old = f"{launcher} train.py --exp_name a --data_path data --lgs en --mlm_steps en --batch_size 2"
    command = maskwright.migrate(old.split()).commands[-1]
    assert command[command.index("--batch-size") + 1] == "64"


def test_no_flag_is_dropped_in_silence():
    result = maskwright.migrate(
        "python create_pretraining_data.py --input_file=a,b --output_file=o.tf --dupe_facter=5 --max_seq_length 64"
    )
    assert result.commands == [["maskwright", "prepare", "a", "b", "--lowercase", "--out", "o-corpus"]]
    assert any("--dupe_facter" in note and "dupe_factor" in note for note in result.notes)
    assert any(note.startswith("--max_seq_length") for note in result.notes)
    with pytest.raises(InputError, match=r"other\.py"):
        maskwright.migrate("python other.py")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "bert/bert_config.json",
            {"family": "bert", "layers": 12, "width": 768, "vocab_size": 30522, "activation": "gelu_new"},
        ),
        (
            "albert/xxlarge/config.json",
            {"family": "albert", "width": 4096, "heads": 64, "embedding_width": 128, "layer_groups": 1},
        ),
    ],
)
def test_old_configs(name, expected):
    assert make_settings(gather({}, shared(f"legacy/{name}"))).model.model_dump(include={*expected}) == expected


def test_tfrecords_get_their_masks_undone(tmp_path):
    records, vocab = shared("legacy/bert/tf_examples.tfrecord"), shared("legacy/bert/vocab.txt")
    with pytest.raises(InputError, match="--tokenizer"):
        maskwright.prepare(records, tmp_path / "corpus")
    maskwright.prepare(records, tmp_path / "corpus", tokenizer=vocab)
    corpus = open_corpus(tmp_path / "corpus")
    original = corpus.vocabulary.tokenizer.encode(shared("legacy/bert/sample_text.txt").read_text()).ids
    part, text = corpus.train[0], np.uint16(original).tobytes()
    assert all(part.tokens[a:b].tobytes() in text for a, b in zip(part.sentences, part.sentences[1:], strict=False))


def test_a_sentencepiece_model_gives_its_own_ids():
    path, lines = (
        shared("legacy/albert/spiece.model"),
        [*SENTENCES[:20], "It's 3.5% (roughly) of the well-known total!"],
    )
    tokenizer = tokenizer_load.load(path, None).tokenizer
    expected = sentencepiece.SentencePieceProcessor(model_file=str(path)).encode([line.lower() for line in lines])
    assert [encoding.ids[1:-1] for encoding in tokenizer.encode_batch(lines)] == expected


def test_fastbpe_keeps_xlms_ids():
    vocabulary = tokenizer_load.load(shared("legacy/xlm/codes_enfr"), None)
    words = [line.split()[0] for line in shared("legacy/xlm/vocab_enfr").read_text().splitlines()[:50]]
    assert vocabulary.tokenizer.encode("the de", add_special_tokens=False).ids == [
        14 + words.index("the"),
        14 + words.index("de"),
    ]
    assert vocabulary.ids == {"cls": 0, "sep": 1, "pad": 2, "unk": 3, "mask": 5}
    assert (
        vocabulary.tokenizer.decode(vocabulary.tokenizer.encode("unbelievably anticonstitutional").ids)
        == "unbelievably anticonstitutional"
    )


@pytest.mark.parametrize("zipped", [False, True])
def test_xlm_data_gives_the_corpus_of_its_text(tmp_path, zipped):
    save_xlm_data(tmp_path / "train.en.pth", SENTENCES, _use_new_zipfile_serialization=zipped)
    (tmp_path / "train.txt").write_text("\n".join(SENTENCES))
    audits = [
        maskwright.prepare(tmp_path / name, tmp_path / f"{name}.corpus").audit for name in ("train.en.pth", "train.txt")
    ]
    assert audits[0] == audits[1]


def test_pickled_code_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"dico": MakesAFolder()}, tmp_path / "train.en.pth")
    with pytest.raises(InputError, match="mkdir"):
        maskwright.prepare(tmp_path / "train.en.pth", tmp_path / "corpus")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_the_papers_settings_are_valid(path):
    assert make_settings(gather({}, path)).recipe in path.stem
