"""Inputs and outputs in `s3://` and `gs://` buckets, by way of a local cache."""
