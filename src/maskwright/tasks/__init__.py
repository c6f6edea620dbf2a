"""The fine-tuning tasks, without torch: their items, encoding, decoding, scores and references."""
