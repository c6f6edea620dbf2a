"""The files that make a Transformers folder a sentence-transformers one."""

import json
from pathlib import Path
from typing import Any, NamedTuple, get_args

from maskwright.config.architecture import Embedding, Similarity
from maskwright.config.request import Request, flatten
from maskwright.config.schema import Settings
from maskwright.storage.export_folder import MODULES, POOLING, SENTENCE_CONFIG, TRANSFORMER_CONFIG

_POOLING_FLAGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "max": "pooling_mode_max_tokens"}
# What describes a model, of the `embedding` settings. The others describe a run.
KEPT_SETTINGS = set(Embedding.model_fields) - {"temperature", "query_tokens", "passage_tokens"}


class Modules(NamedTuple):
    settings: Request
    seq_len: int | None = None
    # In words, a part of the model that we cannot run.
    unsupported: str | None = None


def read(folder: Path) -> Modules | None:
    """Return how the folder's model embeds a text, or None if it is no embedding model of sentence-transformers."""
    if not (folder / MODULES).is_file():
        return None
    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in read_json(folder / MODULES)]
    kinds = [kind for kind, _ in modules]
    if kinds == ["Transformer"]:  # a cross-encoder, which its Transformers class describes in full
        return None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return Modules({}, unsupported=f"the modules {', '.join(kinds)}")
    pooling = read_json(folder / modules[1][1] / "config.json")
    if not pooling:
        return Modules({}, unsupported=f"a pooling module that lacks its file {modules[1][1]}/config.json")
    names = {flag: mode for mode, flag in _POOLING_FLAGS.items()}
    # Recent versions name the mode, where earlier ones had a flag for each.
    modes = pooling.get("pooling_mode") or [names.get(key, key) for key in pooling if "_mode_" in key and pooling[key]]
    mode = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
    if mode not in _POOLING_FLAGS:
        return Modules({}, unsupported=f"{mode} pooling")
    transformer = read_json(folder / TRANSFORMER_CONFIG)
    model = read_json(folder / SENTENCE_CONFIG)
    similarity = model.get("similarity_fn_name")
    embedding = {
        "pooling": mode,
        "normalize": "Normalize" in kinds,
        "similarity": similarity if similarity in get_args(Similarity) else "cosine",
        "truncate_dim": model.get("truncate_dim"),
        "prompts": [[name, text] for name, text in (model.get("prompts") or {}).items() if text is not None],
        "default_prompt": model.get("default_prompt_name"),
        "pool_prompt": pooling.get("include_prompt", True),
        "lowercase": transformer.get("do_lower_case", False),
    }
    seq_len = transformer.get("max_seq_length") or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return Modules(flatten({"embedding": embedding}), seq_len)


def is_cross_encoder(folder: Path, hf_config: dict[str, Any]) -> bool:
    """Say whether any version of sentence-transformers saved the model as one that scores pairs."""
    has_key = not hf_config.keys().isdisjoint(("sbert_ce_default_activation_function", "sentence_transformers"))
    return has_key or read_json(folder / SENTENCE_CONFIG).get("model_type") == "CrossEncoder"


def write(folder: Path, settings: Settings) -> None:
    """Write the files in the layout of sentence-transformers 2, which every later version reads."""
    embedding = settings.embedding
    modules = {"": "Transformer", str(Path(POOLING).parent): "Pooling"}
    if embedding.normalize:
        modules["2_Normalize"] = "Normalize"
    prompts = embedding.prompts_by_name
    # `encode_document` never gets as far as `passage` or `corpus`: it finds an empty `document` first.
    if document := embedding.prompt("document"):
        prompts["document"] = document
    contents = {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ],
        POOLING: {
            "word_embedding_dimension": settings.model.width,
            **{flag: mode == embedding.pooling for mode, flag in _POOLING_FLAGS.items()},
            "include_prompt": embedding.pool_prompt,
        },
        TRANSFORMER_CONFIG: {"max_seq_length": settings.longest_row, "do_lower_case": embedding.lowercase},
        SENTENCE_CONFIG: {
            "prompts": prompts,
            "default_prompt_name": embedding.default_prompt,
            "similarity_fn_name": embedding.similarity,
            "truncate_dim": embedding.truncate_dim,
        },
    }
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def activation(folder: Path) -> dict[str, Any]:
    """Return the keys for a `config.json` that say what is done with this model's logits."""
    config = read_json(folder / "config.json")
    if "activation_fn" in (saved := read_json(folder / SENTENCE_CONFIG)):
        config["sentence_transformers"] = {"activation_fn": saved["activation_fn"]}
    keys = ("problem_type", "sbert_ce_default_activation_function", "sentence_transformers")
    return {key: config[key] for key in keys if key in config}
