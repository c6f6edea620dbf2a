"""Settings: their types (`schema`) and how flags, files and `--set` become them (`request`)."""
