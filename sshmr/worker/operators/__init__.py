"""What a task does to records: commands, functions and aggregates."""
