"""Other trainers: their command lines and their logs."""
