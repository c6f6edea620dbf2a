"""What is learned: each task builds its batches and its model, and computes its losses and metrics."""
