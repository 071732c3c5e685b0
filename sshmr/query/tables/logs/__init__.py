"""The tables of lines, with a file for each format."""
