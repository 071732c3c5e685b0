"""Sorted runs on disk, and their way from one host to another."""
