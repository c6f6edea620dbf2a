"""Opens a pretrained model by name: a run, a Transformers folder or a Hub model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.architecture import ModelConfig
from maskwright.config.request import flatten
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
from maskwright.hf import convert, hub, mean_layer, model_card, sentence, stock, tokenizers, verify
from maskwright.hf.description import Description, described
from maskwright.hf.hub import loading, quiet_transformers
from maskwright.model.heads import HEADS
from maskwright.model.model import Model, assembled, generator_config, generator_weights
from maskwright.objectives import registry
from maskwright.runtime.process_group import ProcessGroup
from maskwright.storage import checkpoint_format
from maskwright.storage.buckets import inputs, remote
from maskwright.storage.checkpoint_format import REFITTED, Checkpoint, CheckpointMetadata, Provenance
from maskwright.storage.export_folder import HEAD_FILES
from maskwright.tasks.registry import task_class
from maskwright.telemetry.log import Log, StageKind

_TASK_SETTINGS = {
    "task", "text_column", "pair_column", "label_column", "label_separator", "seq_len", "stride", "classes", "language",
    "windows", "key_sentence", "ordered_tags", "tag_every_token", "tagging",
}  # fmt: skip
_MASKED_LM_CLASSES = ("ForMaskedLM", "ForPreTraining", "WithLMHeadModel")


@dataclass(frozen=True, kw_only=True)
class Pretrained(Description):
    """A model whose configuration and tokenizer are loaded, and whose weights are read on demand."""

    config: ModelConfig
    # Its Transformers folder, or what its checkpoint says of its run.
    origin: Path | CheckpointMetadata
    # Returns those of a model's weights that this one has.
    read_weights: Callable[[Model], dict[str, Tensor]]
    provenance: Provenance = field(default_factory=Provenance)
    generator: "Pretrained | None" = None
    # If its head was fitted again with its run's held-out examples: the model that those can still score.
    before_refit: "Pretrained | None" = None
    # The keys of `config.json` that tell pipelines and sentence-transformers what to do with its logits, if they are
    # not simply its task's.
    activation: dict[str, Any] | None = None

    @torch.no_grad()
    def load_into(self, model: Model, old_pieces: list[list[int]] | None = None) -> list[str]:
        """Copy the weights into a model. Returns the modules outside the encoder that keep their initial ones.

        With `old_pieces`, each token starts from the mean of those that are listed for it. A model with more rows or
        more positions gets those tables repeated, as Longformer got RoBERTa's positions.
        """
        given = self.read_weights(model)
        tables = {table.data_ptr() for table in model.token_tables()} if old_pieces else set()
        new = []
        for name, tensor in model.state_dict().items():
            if name in given and old_pieces and tensor.data_ptr() in tables:
                rows = old_pieces + [[row % len(given[name])] for row in range(len(old_pieces), len(tensor))]
                tensor.copy_(_means(given[name], rows))
            elif name in given and given[name].shape == tensor.shape:
                tensor.copy_(given[name])
            elif name in given and self._has_grown(given[name], tensor, model.config):
                tensor.copy_(given[name][torch.arange(len(tensor)) % len(given[name])])
            elif head := model.head_of(name):
                new.append(head)
            else:
                message = f"{self.name} has no weights of the shape {list(tensor.shape)} for {name}."
                raise InputError("bad-model", message, "Check that its config.json belongs to its weights.")
        return list(dict.fromkeys(new))

    def _has_grown(self, before: Tensor, after: Tensor, config: ModelConfig) -> bool:
        growths = [(self.config.vocab_size, config.vocab_size), (self.config.max_positions, config.max_positions)]
        return (len(before), len(after)) in growths and before.shape[1:] == after.shape[1:]

    def with_heads(self, *heads: str) -> Model:
        """Return the model in evaluation mode, refusing if it lacks one of these heads."""
        with torch.random.fork_rng(devices=[]):  # the weights that it draws are replaced
            model = stock.model_class(self.config)(self.config, heads, len(self.labels))
        new_heads = self.load_into(model)
        if not new_heads or (new_heads == ["pooler"] and self.config.traits.is_stock):
            return model.eval()
        if "words" in heads and self.config.traits.detection_head:
            message = f"{self.name} has no masked-LM head: an ELECTRA encoder detects replaced words, and guesses none."
            raise InputError(
                "bad-model", message, "Fine-tune it; or name its run, whose checkpoints hold the generator."
            )
        if "words" in heads:
            fix = "Name a model that has one, or train one with `maskwright pretrain --from`."
            raise InputError("bad-model", f"{self.name} has no masked-LM head.", fix)
        raise InputError(
            "bad-model", f"{self.name} has no fine-tuned head.", "Name the output of `maskwright finetune`."
        )


def _means(table: Tensor, groups: list[list[int]]) -> Tensor:
    starts = torch.tensor([0, *map(len, groups[:-1])]).cumsum(0)
    members = torch.tensor([row for group in groups for row in group])
    return F.embedding_bag(members, table.reshape(len(table), -1), starts).reshape(-1, *table.shape[1:])


def open_model(name: str, log: Log, world: ProcessGroup | None = None) -> Pretrained:
    """Open a model. If `world` has several ranks, all of them must call this."""
    checkpoints = f"{name.rstrip('/')}/checkpoints"
    if remote.is_address(name) and inputs.exists(checkpoints):
        inputs.fetch(checkpoints, log)
    if checkpoint_format.folders(run := Path(inputs.cached(name)).expanduser()):
        return from_checkpoint(checkpoint_format.to_export(run, log), name)
    log.stage(f"loading {name}", kind=StageKind.LOADING)
    folder = hub.local_folder(name, log, world or ProcessGroup())
    with quiet_transformers() as transformers, loading(name, "model"):
        hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if type(hf_config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or hf_config.is_encoder_decoder:
            message = f"{name} is a {hf_config.model_type} model, which is no masked-LM encoder."
            raise InputError("bad-model", message, "Name an encoder, such as BERT, RoBERTa, DeBERTa or ModernBERT.")
        values = hf_config.to_dict()
        vocabulary = tokenizers.from_hf(folder, name, is_trained=True)
        if vocabulary.ids["mask"] >= values.get("vocab_size", vocabulary.size):
            message = f"{name} has no mask token among its {values['vocab_size']:,} embeddings."
            raise InputError("bad-tokenizer", message, "Name it as mask_token in the model's tokenizer_config.json.")
        options = mean_layer.readings(convert.config_from_hf(values, name), values)
        task = described(folder, values, 0)["task_settings"].get("task")
        head = task_head(task) if task else "words"
        config = next((option for option in options if _agrees_with_stock(folder, option, vocabulary, head)), None)
        if not config:
            with torch.device("meta"):
                outline = transformers.AutoModelForMaskedLM.from_config(hf_config)
            config = convert.as_stock(hf_config, stock.position_offset(outline))
            log.note(
                f"The fast encoder does not implement this {hf_config.model_type} model, so it runs through its "
                "stock Transformers class, which is slower."
            )
        is_masked_lm = not task or any(name.endswith(_MASKED_LM_CLASSES) for name in values.get("architectures") or [])
        if HEADS[head].file:  # saved as a masked LM's class, even without that head
            is_masked_lm = not _load_hf(folder, config.traits.class_name(("words",)))[1]
        return Pretrained(
            name=name,
            config=config,
            origin=folder,
            vocabulary=vocabulary,
            read_weights=partial(_read_hf_weights, folder, name, config),
            provenance=model_card.provenance(folder, name),
            is_masked_lm=is_masked_lm,
            activation=sentence.activation(folder),
            **described(folder, values, config.max_positions),
        )


def task_head(task: str | None) -> str:
    """Return the name of a task's head."""
    registry.for_task(task)  # which may be what defines it
    return task_class(task).head


def _agrees_with_stock(folder: Path, config: ModelConfig, vocabulary: Vocabulary, head: str) -> bool:
    """Say whether our encoder, given the folder's weights, has the outputs of Transformers' class."""
    heads = ("words" if HEADS[head].file or head == "embedding" else head,)
    hf_model, _ = _load_hf(folder, config.traits.class_name(heads))
    model = assembled(config, heads, hf_model.config.num_labels, partial(_as_ours, hf_model, set(), config))
    return not verify.output_difference(hf_model, model, vocabulary, in_full=config.traits.local_attention)


def as_masked_lm(source: Pretrained, log: Log) -> Pretrained:
    """Return the model that guesses words. Of an ELECTRA run that is the generator, which only checkpoints hold."""
    if not source.generator:
        return source
    log.note("An ELECTRA encoder does not guess words, so this uses the run's generator.")
    return source.generator


def from_checkpoint(checkpoint: Checkpoint, name: str) -> Pretrained:
    metadata = checkpoint.metadata
    embedding = metadata.settings.embedding
    task = "phrases" if "phrases" in metadata.heads else "embed" if embedding.pooling else metadata.settings.task
    if task:
        registry.for_task(task)  # which may be what defines its head
    task_settings = metadata.settings.model_dump(include=_TASK_SETTINGS) | {"task": task}
    task_settings |= metadata.settings.model_dump(include={"label_map"}, exclude_none=True)
    task_settings["seq_len"] = metadata.longest_input or metadata.settings.seq_len
    source = Pretrained(
        name=name,
        config=metadata.settings.model,
        origin=metadata,
        vocabulary=checkpoint.vocabulary(),
        labels=metadata.labels,
        task_settings=task_settings if task else {},
        read_weights=partial(_read_checkpoint_weights, checkpoint),
        provenance=metadata.provenance,
        is_masked_lm="words" in metadata.heads,
        activation=metadata.activation,
        embedding=flatten(embedding.model_dump(include=sentence.KEPT_SETTINGS), "embedding.")
        if task == "embed"
        else {},
    )
    if checkpoint.has_refitted_head():
        as_scored = partial(_read_checkpoint_weights, checkpoint, refitted=False)
        source = replace(source, before_refit=replace(source, read_weights=as_scored))
    if "generator" not in metadata.heads:
        return source
    generator = replace(
        source,
        config=generator_config(source.config),
        read_weights=lambda _: generator_weights(checkpoint.model_weights()),
    )
    return replace(source, generator=generator)


def _read_checkpoint_weights(checkpoint: Checkpoint, model: Model, refitted: bool = True) -> dict[str, Tensor]:
    weights = checkpoint.model_weights()
    if "generator" in checkpoint.metadata.heads and "generator" not in model.heads:
        # The masked-LM head was trained on the generator's states, and means nothing on the encoder's.
        return {name: weights[name] for name in weights if not name.startswith(("transform.", "word_bias"))}
    if f"{model.output_layer}.weight" in weights:
        # The layer as it is shipped: calibrated, and in the units of the user's labels.
        settings = checkpoint.metadata.settings
        for kind, shift in (("weight", 0), ("bias", settings.target_mean)):
            name = f"{model.output_layer}.{kind}"
            calibrated = checkpoint.state.logit_scale * weights[name]
            layer = weights.get(f"{REFITTED}.{kind}", calibrated) if refitted else calibrated
            weights[name] = layer * settings.target_std + shift
    return weights


def _read_hf_weights(folder: Path, name: str, saved: ModelConfig, model: Model) -> dict[str, Tensor]:
    with loading(name, "model"):
        hf_model, absent = _load_hf(folder, model.config.traits.class_name(model.heads))
    state = _as_ours(hf_model, absent, saved, model)
    for file in HEAD_FILES:
        if (folder / file).is_file():
            state |= safetensors.torch.load_file(folder / file)
    return state


def _load_hf(folder: Path, class_name: str) -> tuple[Any, set[str]]:
    """Load a Transformers model. Also returns the names of the weights that the folder lacks, which are random."""
    with quiet_transformers() as transformers:
        # By default it may fetch kernels from the Hub, and fails where it cannot.
        hf_model, info = getattr(transformers, class_name).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True, use_kernels=False
        )
    return hf_model, {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}


def _as_ours(hf_model: Any, absent: set[str], saved: ModelConfig, model: Model) -> dict[str, Tensor]:
    tensors = {key: tensor for key, tensor in hf_model.state_dict().items() if key not in absent}
    state = convert.weights_from_hf(model, tensors, hf_model.config.pad_token_id or 0)
    if "word_bias" in state:  # some published models store two different copies; this is the one in use
        state["word_bias"] = hf_model.get_output_embeddings().bias.detach()
    return mean_layer.without_pooler(state, saved) if saved.has_mean_layer else state
