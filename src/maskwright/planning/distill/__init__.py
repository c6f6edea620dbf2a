"""Plans a distilling run."""
