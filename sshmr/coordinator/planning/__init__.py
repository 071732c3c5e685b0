"""Finds the input on the hosts, and hands it to tasks."""
