"""Runs a finished model: the predictor, its backends, and search."""
