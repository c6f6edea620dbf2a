"""What the trainer learns: each objective has its batches, its losses, its validation and its cost."""
