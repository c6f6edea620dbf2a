"""Transformers import and export, and the older tools' command lines."""
