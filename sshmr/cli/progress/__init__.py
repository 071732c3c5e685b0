"""Shows a job while it runs."""
