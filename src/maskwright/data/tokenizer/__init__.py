"""Trains and loads tokenizers."""
