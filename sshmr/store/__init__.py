"""What the coordinator keeps on disk about each job."""
