"""What a job is, before anything runs: its options, its files and its plan."""
