"""Sampled softmax and the phrase attention, against the formulas worked out separately."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maskwright.config.architecture import Architecture
from maskwright.data.readers.trees import parse
from maskwright.model import sampled_softmax
from maskwright.model.phrase_head import PhraseHead


def test_sampled_softmax_estimates_the_full_loss():
    draw = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 5001) / (1 / np.arange(1, 5001)).sum()
    targets = draw.choice(5000, 300, p=frequencies)
    logits = torch.tensor(np.log(frequencies) + draw.normal(size=(300, 5000))).float()
    logits[torch.arange(150), targets[:150]] += 6
    drawn = {
        name: torch.from_numpy(value) for name, value in sampled_softmax.draw(targets, frequencies, 800, 0, 0).items()
    }
    # With the identity as the output embeddings, the states are the logits.
    scores = sampled_softmax.logits(
        logits[None], torch.nn.Embedding.from_pretrained(torch.eye(5000)), torch.zeros(5000), drawn
    )
    estimate = sampled_softmax.losses(scores, torch.tensor(targets)[None], drawn).mean()
    assert estimate.item() == pytest.approx(F.cross_entropy(logits, torch.tensor(targets)).item(), abs=0.06)


@torch.no_grad()
def test_phrase_attention():
    torch.manual_seed(0)
    head, states = PhraseHead(Architecture(width=8), 5).eval(), 3 * torch.randn(5, 8)
    tree = parse("(3 (2 (2 a) (2 film)) (4 (2 is) (4 (2 very) (3 good))))", "")
    spans = [(0, 5), (0, 2), (2, 5), (3, 5)]
    assert [(phrase.start, phrase.end) for phrase in tree.phrases] == spans
    phrase_children, word_children = [[1, 2], [], [3], []], [[], [0, 1], [2], [3, 4]]

    def attend(query, candidates):
        weights = torch.stack([torch.tanh(query @ candidate / 4) for candidate in candidates]).softmax(0)
        return sum(weight * candidate for weight, candidate in zip(weights, candidates, strict=True))

    t = head.tokens(states)
    resources = [t[start:end].sum(0) / (end - start + 1) for start, end in spans]
    v = [
        head.token_fusion(torch.cat([m, attend(head.token_query(m), t[a:b])]))
        for m, (a, b) in zip(resources, spans, strict=True)
    ]
    expected = []
    for p in range(4):
        candidates = [v[p], *(v[child] for child in phrase_children[p]), *(t[word] for word in word_children[p])]
        u = head.child_fusion(torch.cat([v[p], attend(head.child_query(v[p]), candidates)]))
        expected.append(head.shared_norm(F.gelu(head.second(head.shared_norm(F.gelu(head.first(u)))))))
    padded = torch.tensor([[*((p.start, p.end, p.parent) for p in tree.phrases), (0, 0, -1)]])
    torch.testing.assert_close(head.compose(states[None], padded)[0, :4], torch.stack(expected), atol=1e-4, rtol=0)
