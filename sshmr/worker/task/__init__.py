"""One task from start to end: its folder, the job's code, its input and its output."""
