"""Renders the event log: the terminal, TensorBoard and the HTML report."""
