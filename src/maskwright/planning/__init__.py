"""Turns a request, its data and the hardware into a fully resolved plan."""
