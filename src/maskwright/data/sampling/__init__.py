"""Builds masked sequences from a corpus, each a pure function of its number."""
