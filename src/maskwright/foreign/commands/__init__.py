"""Translates other trainers' command lines."""
