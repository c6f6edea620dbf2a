"""The arithmetic that a token costs, which turns a rate in tokens into a share of the device's peak."""

from maskwright.config.schema import Settings


def per_token(settings: Settings, seq_len: int, scored_pieces: int | None = None) -> float:
    """Operations in matrix products, forward and backward. Work that the exact shortcuts skip is not counted."""
    shape, fast = settings.model, settings.fast
    is_sparse = fast.sparse_output and not settings.task and not {"clm", "phrases"} & {*settings.objective.names}
    predicted = settings.objective.mask_rate if is_sparse else 1.0
    spans = [
        min(seq_len, shape.local_window) if shape.is_local(layer) else seq_len
        for layer in range(shape.layers * shape.inner_layers)
    ]
    blocks = [shape.block_parameters + 2 * shape.width * span for span in spans]
    keys_and_values = 2 * shape.width**2
    skipped = (1 - predicted) * (blocks[-1] - keys_and_values) if fast.sparse_last_block else 0
    output = 0 if settings.task else (shape.width + (scored_pieces or shape.vocab_size or 0)) * shape.table_width
    return 6 * (sum(blocks) - skipped + predicted * output)
