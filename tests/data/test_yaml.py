"""Config files and manifests, as people type them."""

import pytest

from maskwright import InputError
from maskwright.config.request import gather
from maskwright.data.readers.sources import Group, find_sources
from maskwright.telemetry.log import Log


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "a.txt").touch()
        (tmp_path / "a.yaml").write_text(content, encoding="utf-8")
        return str(tmp_path / "a.yaml")

    return save


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("lr: 0.001\nmodel:\n", {"lr": 0.001}),
        (
            "recipe: RoBERTa\ndevice: CPU\ntracker: [MLflow]",
            {"recipe": "roberta", "device": "cpu", "tracker": ["mlflow"]},
        ),
        ("tokenizer: WordPiece\ntext_column: Body", {"tokenizer": "wordpiece", "text_column": "Body"}),
        ("model:\n  # layers: 2\noptimizer: {}\nfast: []\nobjective: ~\nphases:\nseed:\n", {}),
        (
            "language: no\nseed: 010\nkeep_best: yes\ndedup: Off",
            {"language": "no", "seed": 10, "keep_best": True, "dedup": False},
        ),
        ("model.layers: 2\nmodel:\n  heads: 4", {"model.layers": 2, "model.heads": 4}),
        ("text: notes.txt\nvalid: 2024-03-05", {"text": ["notes.txt"], "valid": "2024-03-05"}),
        ('{\n\t"lr": 1e-3,\n\t"text_column": "\\ud83d\\ude00"\n}', {"lr": 0.001, "text_column": "😀"}),
        ("model:\n  <<: {layers: 2, heads: 4}\n  layers: 3", {"model.layers": 3, "model.heads": 4}),
    ],
)
def test_a_config_means_what_it_says(content, expected, saved):
    assert gather({}, saved(content)) == expected


def test_an_empty_section_overrides_nothing(saved):
    assert gather({}, saved("model: {layers: 2}"), {"model": None}) == {"model.layers": 2}


@pytest.mark.parametrize(
    ("content", "code", "place"),
    [
        ("modle:\n", "unknown-setting", "modle"),
        ("model:\n  layers: 2\nmodel:\n  heads: 2\n", "bad-yaml", "line 3"),
        ("model.dropout: 0.2\nmodel:\n  dropout: 0.3\n", "bad-setting", r"model\.dropout.*a\.yaml"),
        ('{"model": {"layers": 2, "layers": 3}}', "bad-yaml", "layers"),
        ("model:\n\tlayers: 2\n", "bad-yaml", r"\\tlayers"),
        ("lr:\xa00.1\nseed: 1\n", "bad-yaml", "line 1"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(150)), "bad-yaml", "deeper"),
        ("time: 1:30\n", "bad-setting", "1:30"),
    ],
)
def test_a_mistake_in_a_config_is_named(content, code, place, saved):
    with pytest.raises(InputError, match=place) as caught:
        gather({}, saved(content))
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("content", "group"),
    [
        ("sources:\n- path: a.txt\n  weight:\n  language:\n  aligned:\n  text_column:\n-\n", Group()),
        ("- {path: a.txt, weight: 1e3, language: no}", Group("no", weight=1000)),
        ("- {path: a.txt, weight: '2.5'}", Group(weight=2.5)),
    ],
)
def test_a_manifest_means_what_it_says(content, group, saved):
    (source,) = find_sources([saved(content)], None, Log())
    assert (source.path.name, source.group, source.aligned, source.text_column) == ("a.txt", group, None, None)


@pytest.mark.parametrize(
    "content",
    ["sources:\n", "sources:\n-\n", "sources:\n- path: a.txt\nweight: 2\n", "- {path: a.txt, weight: .nan}"],
)
def test_a_mistake_in_a_manifest_is_refused(content, saved):
    with pytest.raises(InputError) as caught:
        find_sources([saved(content)], None, Log())
    assert caught.value.code == "bad-manifest"
