"""sshmr beside other systems, on the same data and cores. See README.md."""
