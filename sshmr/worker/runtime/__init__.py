"""The worker's own processes and folders. No job's code runs here."""
