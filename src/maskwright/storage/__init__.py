"""What is kept on disks and in buckets, and whose it is."""
