"""Starts a command on a host and gives a byte stream to it."""
