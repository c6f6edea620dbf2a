"""The README of an exported model."""

from maskwright import units
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.training.checkpoint_format import CheckpointMetadata
from maskwright.version import __version__

_PIPELINES = {
    None: "fill-mask",
    "classify": "text-classification",
    "regress": "text-classification",
    "tag": "token-classification",
}


def text(record: CheckpointMetadata, vocabulary: Vocabulary, summary: str) -> str:
    settings, shape, spent = record.settings, record.settings.model, record.state.spent
    pipeline = _PIPELINES.get(settings.task)
    sample = f"The capital of France is {vocabulary.token('mask')}." if pipeline == "fill-mask" else "Some text."
    usage = ["from transformers import pipeline", "", f'pipeline("{pipeline}", model=FOLDER)({sample!r})']
    parts = [
        "---\nlibrary_name: transformers\n"
        + (f"pipeline_tag: {pipeline}\n" if pipeline else "")
        + "tags: [maskwright]\n---",
        f"# {shape.family}, {shape.layers} layers of width {shape.width}",
        f"Trained with Maskwright {__version__} ({settings.task or ', '.join(settings.objective.names)}) for "
        f"{units.plural(spent.steps, 'step')} and {units.count(spent.tokens)} tokens, in rows of up to "
        f"{settings.longest_row}{f', starting from {settings.from_}' if settings.from_ else ''}.",
        summary,
        _code(usage) if pipeline else "Use it with `maskwright predict FOLDER FILE`, or load it in Transformers.",
    ]
    if len(shape.languages) > 1:
        parts += [
            f"It has language embeddings ({', '.join(shape.languages)}). Pipelines omit them, so pass `langs`:",
            _code(
                [
                    'inputs = tokenizer("Some text.", return_tensors="pt")',
                    f'langs = torch.full_like(inputs["input_ids"], model.config.lang2id["{shape.languages[0]}"])',
                    "model(**inputs, langs=langs)",
                ]
            ),
        ]
    if "phrases" in record.heads:
        parts.append("`phrase_head.safetensors` holds SentiBERT's phrase head, which only Maskwright reads.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _code(lines: list[str]) -> str:
    return "\n".join(["```python", *lines, "```"])
