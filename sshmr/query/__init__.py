"""Compiles one SELECT into a job whose maps and reduces are DuckDB.

`tables` finds the files that the query names, and `schema` settles their columns from samples.
`planner` cuts the query into stages. DuckDB itself parses, binds and prints all SQL (`binder`).
"""
