"""Counts the arithmetic that a token costs, to turn tokens per second into a share of the device's peak."""

from maskwright.config.schema import ResolvedSettings
from maskwright.training.objective import ExampleSizes


def per_token(
    settings: ResolvedSettings, seq_len: int, scored_tokens: int | None = None, sizes: ExampleSizes | None = None
) -> float:
    """Return the operations in matrix products, forward and backward, without those that the exact shortcuts skip."""
    config = settings.model
    predicts_everywhere = settings.task or {"clm", "phrases", "contrastive"} & set(settings.objective.names)
    predicted = settings.objective.mask_rate if settings.fast.sparse_output and not predicts_everywhere else 1.0
    if sizes:
        seq_len = min(seq_len, round(sizes.tokens_per_row))
        predicted = 1 / seq_len if sizes.reads_first_token else 1.0

    multiplications: list[float] = []
    for layer in range(settings.trained_depth):
        span = min(seq_len, config.local_window) if config.is_local(layer) else seq_len
        multiplications.append(config.block_parameters + 2 * config.width * span)
    if settings.fast.sparse_last_block and not config.traits.is_stock:
        keys_and_values = 2 * config.width**2
        multiplications[-1] = keys_and_values + predicted * (multiplications[-1] - keys_and_values)
    output = (config.width + (scored_tokens or config.vocab_size)) * config.table_width
    if settings.task or settings.embeds:
        output = 0
    # A multiplication and an addition, once forward and twice backward.
    return 6 * (sum(multiplications) + predicted * output)
