"""A model without a run is exported as it is."""

import published
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

import maskwright

PAIR = ("The old baker kneads dough.", "The judge hears cases.")


@pytest.mark.parametrize(
    ("kind", "class_name"), [("bert", "AutoModel"), ("mpnet", "AutoModel"), ("electra", "AutoModelForPreTraining")]
)
def test_an_encoder_needs_no_masked_lm_head(kind, class_name, corpus, tmp_path):
    auto_class = getattr(transformers, class_name)
    source = published.save(tmp_path / "source", kind, corpus, auto_class)
    assert maskwright.export(source, tmp_path / "out").step is None
    inputs = transformers.AutoTokenizer.from_pretrained(source)(PAIR[0], return_tensors="pt")
    before, after = (auto_class.from_pretrained(folder)(**inputs)[0] for folder in (source, tmp_path / "out"))
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("saved_by", ["transformers", "sentence-transformers"])
def test_a_reranker_keeps_its_scores(saved_by, corpus, tmp_path):
    options = {"num_labels": 1}
    if saved_by == "transformers":
        options["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity"
    scorer = transformers.AutoModelForSequenceClassification
    source = published.save(tmp_path / "a", "distilbert", corpus, scorer, **options)
    if saved_by != "transformers":
        CrossEncoder(str(source), activation_fn=torch.nn.Identity()).save(str(source := tmp_path / "b"))
    maskwright.export(source, tmp_path / "out")

    def scores(folder):
        pipeline = transformers.pipeline("text-classification", folder)
        return float(CrossEncoder(folder).predict(PAIR)), pipeline(PAIR[0])[0]["score"]

    assert scores(str(tmp_path / "out")) == pytest.approx(scores(str(source)), abs=1e-5)
