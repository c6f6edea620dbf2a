"""The model card: the README of an exported model."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.config.yaml_files import parse_yaml
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.health.verdict import Outcome
from maskwright.model.heads import HEADS
from maskwright.reporting import formatting
from maskwright.storage.buckets import remote
from maskwright.storage.checkpoint_format import Provenance
from maskwright.storage.export_folder import CARD
from maskwright.storage.train_state import Progress
from maskwright.tasks.registry import task_class
from maskwright.version import __version__

# The Hub takes no other form of language code.
_LANGUAGE = re.compile("[a-z]{2,3}|multilingual|code")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LINK = re.compile(r"https?://\S+|LICENSE(\.\w+)?")
# With these a pipeline takes a long text without an error, and answers in whole words.
_PIPELINE_OPTIONS = {
    "text-classification": ", truncation=True",
    "token-classification": ', aggregation_strategy="first"',
}


def provenance(folder: Path, name: str) -> Provenance:
    """Read a model's licence and languages from its card. A local model passes on the base model that it names."""
    try:
        header = re.match(r"\s*---\s*\n(.*?)\n---", (folder / CARD).read_text(encoding="utf-8"), re.DOTALL)
        card = dict(parse_yaml(header[1], CARD)) if header else {}
    except (OSError, ValueError, TypeError, InputError):
        card = {}
    if not (Path(name).expanduser().is_dir() or remote.is_address(name)):
        card["base_model"] = name.partition("@")[0]
    elif card.get("tags") != ["maskwright"] and not _was_downloaded(str(card.get("base_model"))):
        card["base_model"] = None  # a relative path looks just like a name on the Hub
    languages = card.get("language")
    languages = languages if isinstance(languages, list) else [languages]
    stated: dict[str, Any] = {key: card[key] for key in Provenance.model_fields if isinstance(card.get(key), str)}
    # YAML reads Norwegian's code as false.
    stated["language"] = ["no" if code is False else str(code) for code in languages if code is not None]
    return Provenance(**stated)


def _was_downloaded(name: str) -> bool:
    import huggingface_hub

    try:
        return isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str)
    except ValueError:
        return False


def text(
    settings: Settings,
    heads: Collection[str],
    inherited: Provenance,
    vocabulary: Vocabulary,
    outcome: Outcome,
    window: int,
    spent: Progress | None = None,
) -> str:
    """Return the card. It is made to be published, so it names no file or folder."""
    inherited = published_part(inherited)
    config = settings.model
    pipeline = task_class(settings.task).pipeline if settings.task else "fill-mask"
    if "replaced" in heads or "embedding" in heads:
        pipeline = "feature-extraction"
    if settings.embeds:
        pipeline = "sentence-similarity"
    parts = [
        _front_matter(settings, inherited, pipeline, outcome),
        f"# {config.model_type}, {config.layers} layers of width {config.width}",
        _training(settings, inherited, spent),
        outcome.verdict,
        _tradeoff(outcome),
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
    if config.has_mean_layer and "sequence" in heads:
        parts.append(
            f"Its config.json has {config.layers + 1} layers. The last only takes the mean of the tokens' states, "
            "and should not be trained."
        )
    parts += _unlike_the_pipeline(settings, pipeline, vocabulary, window)
    for head in heads:
        if HEADS[head].file:
            parts.append(f"`{HEADS[head].file}` holds the {head} head, which Transformers does not read.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _unlike_the_pipeline(settings: Settings, pipeline: str | None, vocabulary: Vocabulary, window: int) -> list[str]:
    """Say where the stock pipeline answers otherwise than the predictor, whose scores the card has."""
    differences = []
    if settings.windows:
        key = (
            "" if settings.key_sentence == "neither" else f", in which the {settings.key_sentence} sentence counts half"
        )
        differences.append(
            f"The pipeline cuts a text at {window:,} tokens. Maskwright reads a longer one whole, in windows that "
            f"overlap, and takes the mean of their logits{key}."
        )
    if pipeline == "token-classification":
        differences.append(
            f"The pipeline cuts a text at {settings.model.max_positions:,} tokens, unless it is given a `stride`. "
            f"Maskwright reads any text whole, in windows of up to {window:,} tokens that overlap."
        )
        if settings.tag_every_token:
            differences.append("Maskwright tags every token, so its entities may begin or end inside a word.")
        elif vocabulary.inner_prefix:
            differences.append("In kana, Thai and the like, the pipeline cannot end an entity inside a run of letters.")
        else:
            differences.append("The pipeline ends words only at spaces, so its entities take in the punctuation.")
    if settings.ordered_tags:
        differences.append(
            "The pipeline takes each word's likeliest tag alone, which is usually less accurate. Maskwright takes the "
            "likeliest sequence of tags in which every entity is whole."
        )
    heading = "Its scores are for the answers of `maskwright.load(FOLDER).predict(texts)`, which can differ:"
    return [heading, "\n".join(f"- {each}" for each in differences)] if differences else []


def published_part(inherited: Provenance) -> Provenance:
    """Return it without the local paths that other tools put in their cards."""
    forms = {"base_model": _HUB_NAME, "license_link": _LINK}
    private = [key for key, form in forms.items() if not form.fullmatch(getattr(inherited, key) or "")]
    return inherited.model_copy(update=dict.fromkeys(private))


def _front_matter(settings: Settings, inherited: Provenance, pipeline: str | None, outcome: Outcome) -> str:
    """Return the Hub's metadata. Of the user's text it holds only language codes."""
    languages = [settings.language] if settings.language else settings.model.languages or inherited.language
    fields = {
        "library_name": "sentence-transformers" if settings.embeds else "transformers",
        "pipeline_tag": pipeline,
        "tags": ["maskwright"],
        **inherited.model_dump(),
        "language": [code for code in languages if _LANGUAGE.fullmatch(code)],
    }
    scores = [
        {"type": name, "value": round(value, 4)} for name, value in outcome.scores.items() if math.isfinite(value)
    ]
    if scores:
        task = {"type": pipeline or "text-classification"}
        dataset = {"name": "the run's validation set", "type": "validation"}
        results = [{"task": task, "dataset": dataset, "metrics": scores}]
        fields["model-index"] = [{"name": settings.model.model_type, "results": results}]
    stated = {key: value for key, value in fields.items() if value}
    return f"---\n{yaml.safe_dump(stated, sort_keys=False, default_flow_style=None)}---"


def _training(settings: Settings, inherited: Provenance, spent: Progress | None) -> str:
    if not spent:
        return f"Exported with Maskwright {__version__}, which has not changed its weights."
    base = _as_text(inherited.base_model or "an unpublished model")
    is_direct = not inherited.base_model or str(settings.from_).partition("@")[0] == inherited.base_model
    origin = f", starting from {'' if is_direct else 'a descendant of '}{base}" if settings.from_ else ""
    verb = "Distilled" if settings.command == "distill" else "Trained"
    return (
        f"{verb} with Maskwright {__version__} ({settings.task or ', '.join(settings.objective.names)}) for "
        f"{units.plural(spent.steps, 'step')} and {units.count(spent.tokens)} tokens, in rows of up to "
        f"{settings.longest_row}{origin}."
    )


def _tradeoff(outcome: Outcome) -> str:
    if not outcome.tradeoff:
        return ""
    header, *rows = formatting.tradeoff(outcome.tradeoff, outcome.references)
    lines = (f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
    return "\n".join([*lines, "", formatting.tradeoff_conditions(outcome.tradeoff)])


def _usage(pipeline: str | None, vocabulary: Vocabulary) -> str:
    if not pipeline:
        return "Use it with `maskwright predict FOLDER FILE`, or load it in Transformers."
    if pipeline == "sentence-similarity":
        usage = 'SentenceTransformer(FOLDER).encode(["Some text."])'
        return _code("from sentence_transformers import SentenceTransformer", "", usage)
    sample = f"The capital of France is {vocabulary.token('mask')}." if pipeline == "fill-mask" else "Some text."
    usage = f'pipeline("{pipeline}", model=FOLDER)({sample!r}{_PIPELINE_OPTIONS.get(pipeline, "")})'
    return _code("from transformers import pipeline", "", usage)


def _as_text(name: str) -> str:
    """Return a user's name for something with character references for all that Markdown or HTML would act on."""
    return re.sub(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", name)


def _as_literal(name: str) -> str:
    """Return a Python string literal that can neither end a code block nor be taken for markup."""
    return re.sub(r"[<>`\[\]]", lambda match: f"\\x{ord(match[0]):02x}", json.dumps(name, ensure_ascii=False))


def _code(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])
