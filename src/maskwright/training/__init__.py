"""The one loop, with its state, checkpoints, optimizers and schedules."""
