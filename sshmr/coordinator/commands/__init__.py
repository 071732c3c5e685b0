"""Visits to the hosts that are not jobs: check, sample, rerun and clean."""
