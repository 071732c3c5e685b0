"""The input formats. A new one is a subclass of `reader.Format`, and a line in its FORMATS."""
