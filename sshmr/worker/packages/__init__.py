"""The packages that travel with a job, on the host's side."""
