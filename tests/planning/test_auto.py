"""The default size and batch, on simulated hardware."""

import pytest
import torch

from maskwright import recipes
from maskwright.planning.advice import on_starting_point
from maskwright.planning.auto import Resources, resolve
from maskwright.runtime.device import Device

H100 = Device(torch.device("cuda"), "H100", "bf16", 80 * 10**9)
CPU = Device(torch.device("cpu"), "cpu", "fp32", 16 * 10**9)


def chosen(given, processes=1, device=H100, flops=700e12, corpus_tokens=10**10):
    resources = Resources(corpus_tokens, device, flops, processes)
    settings = resolve(recipes.load("modern"), {"model.vocab_size": 32_768}, given, resources)
    return settings.size, settings.batch_size * settings.seq_len


@pytest.mark.parametrize(
    ("given", "processes", "tokens"),
    [
        ({"time": "10m"}, 1, 65_536),
        ({"time": "10m"}, 4, 131_072),
        ({"time": "10m"}, 64, 262_144),
        ({"tokens": 10**9}, 1, 32_768),
        ({"tokens": 10**9}, 64, 32_768),
        ({"steps": 10_000}, 64, 16_384),
        ({"steps": 100}, 64, 2048),
    ],
)
def test_the_default_batch(given, processes, tokens):
    assert chosen(given, processes)[1] == tokens


@pytest.mark.parametrize("corpus_tokens", [10**7, 10**9, 10**11])
@pytest.mark.parametrize("given", [{}, {"time": "1m"}, {"time": "10m"}, {"time": "24h"}, {"epochs": 2}])
def test_the_default_batch_never_shrinks_as_devices_are_added(given, corpus_tokens):
    batches = [chosen(given, processes, corpus_tokens=corpus_tokens)[1] for processes in (1, 2, 3, 8, 16, 64, 512)]
    assert batches == sorted(batches)


def test_the_size_grows_with_the_budget_and_is_held_back_by_the_text():
    assert chosen({"time": "1m"}, device=CPU, flops=100e9)[0] == "tiny"
    assert chosen({"time": "5m"}, device=CPU, flops=150e9)[0] == "tiny-wide"
    assert chosen({"time": "24h"}, processes=8)[0] == "large"
    assert chosen({"time": "24h"}, processes=8, corpus_tokens=2 * 10**6)[0] == "mini"


@pytest.mark.parametrize(
    ("tokens", "corpus_tokens", "advised"), [(10**7, 10**10, True), (10**10, 10**6, True), (10**10, 10**10, False)]
)
def test_too_little_text_or_budget_is_told_of_published_models(tokens, corpus_tokens, advised):
    resources = Resources(corpus_tokens, H100, 700e12, 1)
    settings = resolve(recipes.load("modern"), {"model.vocab_size": 32_768}, {"tokens": tokens}, resources)
    assert ("--from" in (on_starting_point(settings, None, None, resources) or "")) == advised
