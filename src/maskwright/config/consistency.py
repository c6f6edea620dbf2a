"""Refuses settings that are each valid, but not together."""

from collections.abc import Iterator

from maskwright.config.schema import Settings
from maskwright.errors import InputError

# A message and its fix.
Conflicts = Iterator[tuple[str, str]]


def check(settings: Settings) -> None:
    for conflicts in (_in_dimensions(settings), _with_family(settings)):
        for message, fix in conflicts:
            raise InputError("bad-setting", message, fix)


def _in_dimensions(settings: Settings) -> Conflicts:
    config = settings.model
    rotary = config.traits.rotary  # rotates a head's dimensions in pairs
    if config.width % (2 * config.heads if rotary else config.heads):
        heads = f"{config.heads} heads of even size" if rotary else f"{config.heads} heads"
        yield f"model.width {config.width} does not divide into {heads}.", "Change model.width or model.heads."
    if config.max_positions and settings.longest_row > config.max_positions:
        yield (
            f"Rows of {settings.longest_row} tokens are longer than the model's {config.max_positions} positions.",
            f"Use --seq-len {config.max_positions} or less.",
        )


def _with_family(settings: Settings) -> Conflicts:
    config = settings.model
    family = config.traits
    objectives = set(settings.objective.names)
    a_model = f"A {config.model_type} model"
    wrongly_shared = (config.layer_groups or config.inner_layers > 1) and not family.shared_layers
    if wrongly_shared or (config.embedding_width and not family.factorised_embeddings):
        yield f"{a_model} has no factorised embeddings or shared layers.", "Use --recipe albert."
    if (config.layer_groups or 1) > config.layers:
        yield f"{config.layers} layers cannot fill {config.layer_groups} groups.", "Lower model.layer_groups."
    if family.is_stock and (objectives - {"mlm", "contrastive"} or settings.fast.compile):
        yield (
            f"{a_model} runs through its stock class, which takes neither other objectives nor compiling.",
            "Drop --recipe and fast.compile, or start from a BERT, RoBERTa or ModernBERT model.",
        )
    if bool(config.segments) != family.segments and not family.is_stock:
        yield f"{a_model} cannot have model.segments={config.segments}.", f"Leave it to --recipe {family.recipe}."
    if settings.task and config.mean_pooling and not family.can_pool_by_mean:
        yield f"{a_model} that pools by the mean could not be exported.", "Drop model.mean_pooling."
    if refusal := family.refusal(config.model_dump()):
        yield refusal
    if not family.languages and (config.languages or "clm" in objectives):
        yield f"{a_model} has neither language embeddings nor causal LM.", "Use --recipe xlm."
    needs_attention_bias = family.biases or settings.fast.neighbour_init
    if not config.attention_bias and needs_attention_bias and not settings.from_:
        yield (
            "model.attention_bias=false is for ModernBERT without the neighbour initialisation.",
            "Drop it, or add --set fast.neighbour_init=false.",
        )
    if not family.pair_head and objectives & {"nsp", "sop"}:
        yield f"{a_model} has no head for sentence pairs.", "Use --recipe bert or albert, or --set objective.names=mlm."
    if "contrastive" in objectives and (len(objectives) > 1 or not settings.from_):
        yield "The embed recipe has one objective, and starts from a pretrained model.", "Name one with --from."
    has_other_states = family.is_stock or config.table_width != config.width or objectives & {"rtd", "clm", "phrases"}
    if settings.objective.pooled_weight and has_other_states:
        yield (
            "The pooled loss needs masked LM on our own encoder, with embeddings as wide as its states.",
            "Use --set objective.pooled_weight=0.",
        )
    if "rtd" in objectives and not family.detection_head:
        yield f"{a_model} has no head for replaced-token detection.", "Use --recipe electra."
    if "rtd" in objectives and objectives != {"mlm", "rtd"}:
        yield (
            "rtd goes with mlm, which trains its generator, and no other objective.",
            "Use --set objective.names=mlm,rtd.",
        )
