"""Embedding models: what pretraining, fine-tuning and search share."""
