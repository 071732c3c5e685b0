"""The packages that travel with a job: which are wanted, and which wheels each host gets."""
