"""The Python API: one function per command. Importing it loads no torch."""
