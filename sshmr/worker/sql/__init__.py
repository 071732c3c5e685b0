"""Runs the stages of a compiled query, with DuckDB's program evaluating every expression."""
