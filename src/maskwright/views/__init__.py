"""Renderings of the event log."""
