"""Moves map output between hosts."""
