"""Writes TPC-DS or TPC-H as Parquet, with its queries. joins.py runs it in another venv."""

import json
import sys
from importlib.metadata import files
from pathlib import Path

import duckdb

FILES = 3  # of each table

suite, scale, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
(extension,) = (f for f in files(f"duckdb-extension-{suite}") if f.suffix == ".duckdb_extension")
database = duckdb.connect(folder / "draft.duckdb")
database.execute(f"LOAD '{extension.locate()}'")
database.execute(f"CALL {'dsdgen' if suite == 'tpcds' else 'dbgen'}(sf = {scale})")
for (table,) in database.execute("SHOW TABLES").fetchall():
    (folder / table).mkdir()
    (rows,) = database.execute(f"SELECT count(*) FROM {table}").fetchone()
    for n in range(FILES):
        third = f"rowid >= {rows * n // FILES} AND rowid < {rows * (n + 1) // FILES}"
        database.execute(f"COPY (FROM {table} WHERE {third}) TO '{folder}/{table}/{n}.parquet'")
queries = database.execute(f"SELECT query_nr, query FROM {suite}_queries()").fetchall()
database.close()
(folder / "draft.duckdb").unlink()
(folder / "queries.json").write_text(json.dumps(dict(queries)))
