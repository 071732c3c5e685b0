"""The tables of a query: which files they are, which columns they have, and how DuckDB parses them.

`references` finds them in the query. Each kind is a subclass of `base.InputTable`, which settles
one schema from the hosts' samples and writes the SQL that holds every record to it.
"""
