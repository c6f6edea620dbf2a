"""The model card: the README of an exported model."""

import json
import re

from maskwright import units
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.tasks.finetune.registry import task_class
from maskwright.training.checkpoint_format import CheckpointMetadata
from maskwright.version import __version__


def text(metadata: CheckpointMetadata, vocabulary: Vocabulary, verdict: str) -> str:
    settings = metadata.settings
    config = settings.model
    pipeline = task_class(settings.task).pipeline if settings.task else "fill-mask"
    if "replaced" in metadata.heads:
        pipeline = "feature-extraction"
    parts = [
        _front_matter(pipeline),
        f"# {config.family}, {config.layers} layers of width {config.width}",
        _training(metadata),
        verdict,
        _usage(pipeline, vocabulary),
    ]
    if len(config.languages) > 1:
        languages = _as_text(", ".join(config.languages))
        first = _as_literal(config.languages[0])
        parts.append(f"It has language embeddings ({languages}). Pipelines omit them, so pass `langs`:")
        parts.append(
            _code(
                'inputs = tokenizer("Some text.", return_tensors="pt")',
                f'langs = torch.full_like(inputs["input_ids"], model.config.lang2id[{first}])',
                "model(**inputs, langs=langs)",
            )
        )
    if "phrases" in metadata.heads:
        parts.append("`phrase_head.safetensors` holds SentiBERT's phrase head, which only Maskwright reads.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _front_matter(pipeline: str | None) -> str:
    pipeline_tag = f"pipeline_tag: {pipeline}\n" if pipeline else ""
    return f"---\nlibrary_name: transformers\n{pipeline_tag}tags: [maskwright]\n---"


def _training(metadata: CheckpointMetadata) -> str:
    settings = metadata.settings
    spent = metadata.state.spent
    origin = f", starting from {_as_text(settings.from_)}" if settings.from_ else ""
    return (
        f"Trained with Maskwright {__version__} ({settings.task or ', '.join(settings.objective.names)}) for "
        f"{units.plural(spent.steps, 'step')} and {units.count(spent.tokens)} tokens, in rows of up to "
        f"{settings.longest_row}{origin}."
    )


def _usage(pipeline: str | None, vocabulary: Vocabulary) -> str:
    if not pipeline:
        return "Use it with `maskwright predict FOLDER FILE`, or load it in Transformers."
    sample = f"The capital of France is {vocabulary.token('mask')}." if pipeline == "fill-mask" else "Some text."
    return _code("from transformers import pipeline", "", f'pipeline("{pipeline}", model=FOLDER)({sample!r})')


def _as_text(name: str) -> str:
    """Return a user's name for something with character references for all that Markdown or HTML would act on."""
    return re.sub(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", name)


def _as_literal(name: str) -> str:
    """Return a Python string literal that can neither end a code block nor be taken for markup."""
    return re.sub(r"[<>`\[\]]", lambda match: f"\\x{ord(match[0]):02x}", json.dumps(name, ensure_ascii=False))


def _code(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])
