"""From files to batches of token ids. Needs no torch."""
