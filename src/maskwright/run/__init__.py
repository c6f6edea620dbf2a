"""The life of one run: launch, output folder, resume, training and export."""
