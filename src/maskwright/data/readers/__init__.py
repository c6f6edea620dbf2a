"""Reads input files. `detect` inspects a file once, into an `InputFile`, and the other modules read by that."""
