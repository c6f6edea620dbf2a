"""From text files to a memory-mapped token store."""
