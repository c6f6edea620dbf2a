"""Settings that are each valid, but not together."""

from maskwright.config.schema import Settings
from maskwright.errors import InputError


def check(settings: Settings) -> None:
    shape, names = settings.model, {*settings.objective.names}
    family, positions = shape.family, shape.max_positions or settings.longest_row
    shares = shape.embedding_width or shape.layer_groups or shape.inner_layers > 1
    rules = [
        (
            shape.width % (shape.heads * (2 if shape.modern else 1)),
            f"model.width {shape.width} does not divide into {shape.heads} heads{' of even size' * shape.modern}.",
            "Change model.width or model.heads.",
        ),
        (
            settings.longest_row > positions,
            f"Rows of {settings.longest_row} tokens are longer than the model's {positions} positions.",
            f"Use --seq-len {positions} or less.",
        ),
        (
            shares and family != "albert",
            f"A {family} model has no factorised embeddings or shared layers.",
            "Use --recipe albert.",
        ),
        (
            (shape.layer_groups or 1) > shape.layers,
            f"{shape.layers} layers cannot fill {shape.layer_groups} groups.",
            "Lower model.layer_groups.",
        ),
        (
            bool(shape.segments) != (family in ("bert", "albert", "roberta")),
            f"A {family} model cannot have model.segments={shape.segments}.",
            f"Leave it to --recipe {'modern' if shape.modern else family}.",
        ),
        (
            family == "xlm" and (shape.inner_width != 4 * shape.width or shape.activation not in ("gelu", "relu")),
            "Transformers' XLM has a feed-forward of 4 × width, with gelu or relu.",
            "Change model.ffn_width or model.activation.",
        ),
        (
            family != "xlm" and (shape.languages or "clm" in names),
            f"A {family} model has neither language embeddings nor causal LM.",
            "Use --recipe xlm.",
        ),
        (
            not shape.attention_bias and (not shape.modern or settings.fast.neighbour_init) and not settings.from_,
            "model.attention_bias=false is for ModernBERT without the neighbour initialisation.",
            "Drop it, or add --set fast.neighbour_init=false.",
        ),
        (
            names & {"nsp", "sop"} and family not in ("bert", "albert"),
            f"A {family} model has no head for sentence pairs.",
            "Use --recipe bert or albert, or --set objective.names=mlm.",
        ),
    ]
    for broken, message, fix in rules:
        if broken:
            raise InputError("bad-setting", message, fix)
