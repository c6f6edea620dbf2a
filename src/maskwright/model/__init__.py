"""One encoder for every architecture, and its initialisation."""
