"""Hadoop Streaming's rules inside a task. Only the jobs that ask for them import this package."""
