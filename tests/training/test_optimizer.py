"""The optimizers, against the formulas worked out separately."""

import numpy as np
import pytest
import torch

from maskwright.config import schema
from maskwright.training.optimizer import Optimizers, orthogonalise


def test_lamb():
    draw, layer = np.random.default_rng(0), torch.nn.Linear(3, 2).double()
    optimizer = Optimizers(layer, schema.OptimizerSettings(name="lamb", beta2=0.999))
    expected = {name: [value.detach().numpy().copy(), 0, 0] for name, value in layer.named_parameters()}
    for step in range(1, 5):
        for name, parameter in layer.named_parameters():
            w, m, v = expected[name]
            g = draw.normal(size=w.shape)
            parameter.grad = torch.tensor(g)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            u = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-6)
            if name == "weight":  # biases get neither decay nor a trust ratio
                u = u + 0.01 * w
                u = u * np.linalg.norm(w) / np.linalg.norm(u)
            expected[name] = [w - 0.05 * u, m, v]
        optimizer.step(0.05)
    for name, parameter in layer.named_parameters():
        np.testing.assert_allclose(parameter.detach(), expected[name][0], atol=1e-6)


def test_muon_keeps_the_directions_and_evens_out_their_sizes():
    matrices = torch.randn(3, 8, 24, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalise(matrices) @ right.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    assert 0.6 < sizes.min() <= sizes.max() < 1.25
    torch.testing.assert_close(inner, torch.diag_embed(sizes), atol=1e-4, rtol=0)


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"encoder": torch.nn.ModuleDict({"blocks": torch.nn.Linear(8, 24, bias=False)})})
    ours = model.encoder.blocks.weight
    theirs = torch.nn.Parameter(ours.detach().clone())
    start = ours.detach().clone()
    optimizers = Optimizers(model, schema.OptimizerSettings(name="muon", muon_lr_ratio=2))
    reference = torch.optim.Muon([theirs], lr=0.02, momentum=0.9, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.clone()
        optimizers.step(0.01)
        reference.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # torch's iterates in bf16


@pytest.mark.parametrize("by_muon", [False, True])
def test_muon_can_take_the_transform_too(by_muon):
    model = torch.nn.ModuleDict({"transform": torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 4)})})
    state = Optimizers(model, schema.OptimizerSettings(name="muon", muon_transform=by_muon)).named_state()
    assert ("transform.dense.weight.square" in state) != by_muon
    assert "transform.dense.bias.square" in state


def test_the_word_embeddings_take_their_multiple_of_the_rate():
    tables = torch.nn.ModuleDict({name: torch.nn.Embedding(3, 2) for name in ("words", "positions")})
    for table in tables.values():
        table.weight.detach().zero_()
        table.weight.grad = torch.ones(3, 2)
    Optimizers(torch.nn.ModuleDict({"encoder": tables}), schema.OptimizerSettings(word_lr_ratio=4)).step(0.01)
    torch.testing.assert_close(tables.words.weight, torch.full((3, 2), -0.04))
    torch.testing.assert_close(tables.positions.weight, torch.full((3, 2), -0.01))


def test_three_steps_from_rescaled_rows_even_out_a_steep_spectrum_as_well_as_five():
    left, _, right = torch.linalg.svd(torch.randn(1, 128, 192, generator=torch.Generator().manual_seed(0)), False)
    for sizes in (torch.ones(128), torch.arange(1.0, 129) ** -0.5):
        few, usual = (torch.linalg.svdvals(orthogonalise(left * sizes @ right, steps)) for steps in (3, 5))
        assert min(few.min(), usual.min()) > 0.6 and few.max() < 1.25


@pytest.mark.parametrize("sparse", [True, False])
def test_lazy_words_step_as_adam_without_momentum_does_and_leave_the_other_rows_alone(sparse):
    torch.manual_seed(0)
    ours, theirs = torch.nn.Embedding(6, 4, sparse=sparse), torch.nn.Embedding(6, 4)
    theirs.load_state_dict(ours.state_dict())
    model = torch.nn.ModuleDict({"encoder": torch.nn.ModuleDict({"words": ours})})
    optimizers = Optimizers(model, schema.OptimizerSettings(lazy_words=True, beta2=0.7, word_lr_ratio=2))
    reference = torch.optim.Adam(theirs.parameters(), 0.2, betas=(0.0, 0.7), eps=1e-6)
    for ids in ([0, 1, 1], [2], [2, 3], [0, 2]):
        before = ours.weight.detach().clone()
        for table in (ours, theirs):
            table.zero_grad()
            table(torch.tensor(ids)).square().sum().backward()
        optimizers.step(0.1)
        reference.step()
        assert (ours.weight != before).any(1).tolist() == [row in ids for row in range(6)]
    torch.testing.assert_close(ours.weight, theirs.weight)
