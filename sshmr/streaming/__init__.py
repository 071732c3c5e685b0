"""Translates a Hadoop Streaming command line into a job for sshmr's one engine."""
