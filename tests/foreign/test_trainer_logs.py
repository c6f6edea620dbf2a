"""Real runs of the Transformers Trainer, judged from each of the logs that it leaves."""

import contextlib

import numpy as np
import pytest
import transformers

import maskwright

VOCABULARY = 600
MASK = 1


def examples(learnable):
    """Return sequences with one word hidden. In a learnable one, all the words are the same."""
    draw = np.random.default_rng(0)
    words = (VOCABULARY ** draw.random((4000, 1 if learnable else 4))).astype(int).clip(2)
    rows = np.broadcast_to(words, (len(words), 4)).tolist()
    return [{"input_ids": [MASK, *row[1:]], "labels": [row[0], -100, -100, -100]} for row in rows]


@pytest.mark.parametrize(
    ("expected", "options"),
    [
        (None, {"learning_rate": 1e-2, "warmup_steps": 20, "max_steps": 200}),
        ("plateau", {"learning_rate": 2e-2, "lr_scheduler_type": "constant", "max_steps": 600}),
        ("non-finite", {"learning_rate": 1e9, "max_grad_norm": 0, "optim": "sgd", "max_steps": 60}),
    ],
)
def test_the_console_the_state_and_tensorboard_agree(tmp_path, expected, options):
    transformers.set_seed(0)
    shape = {"hidden_size": 32, "num_attention_heads": 1, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **shape))
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        per_device_train_batch_size=32,
        logging_steps=20,
        save_strategy="no",
        report_to="tensorboard",
        disable_tqdm=False,
        use_cpu=True,
        **options,
    )
    with (
        (tmp_path / "console.log").open("w", encoding="utf-8") as console,
        contextlib.redirect_stdout(console),
        contextlib.redirect_stderr(console),
    ):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples(learnable=expected is None))
        trainer.train()
        trainer.save_state()
    for log in ("console.log", "trainer_state.json", "runs"):
        status = maskwright.status(tmp_path / log)
        assert (status.state, status.step) == ("finished", options["max_steps"])
        assert status.health == ("unhealthy" if expected else "healthy"), status.verdict
        assert expected is None or status.findings[0].code == expected
