"""What is learned: rows, a head, a loss and its measures."""
