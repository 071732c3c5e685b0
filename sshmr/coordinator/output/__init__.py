"""Collects the result, checks it and publishes it."""
