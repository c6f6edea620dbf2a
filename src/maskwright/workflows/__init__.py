"""One function per command: the Python API, wiring the layers below."""
