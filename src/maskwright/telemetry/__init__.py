"""Events, their log file, and heartbeats."""
