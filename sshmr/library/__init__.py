"""What the library does before and after a job, which `sshmr.api` presents."""
