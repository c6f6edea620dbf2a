"""Builds and opens the memory-mapped token store."""
