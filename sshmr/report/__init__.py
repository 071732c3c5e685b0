"""What a job's record tells: the logs, and one HTML page that needs no network and no script."""
