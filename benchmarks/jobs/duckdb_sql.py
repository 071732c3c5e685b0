import os
import sys
from pathlib import Path

import duckdb

QUERIES = {
    "words": """
        SELECT word, count(*) FROM (
            SELECT unnest(string_split(line, ' ')) AS word
            FROM read_csv($files, header = false, delim = '\t', columns = {line: 'VARCHAR'})
        ) GROUP BY word""",
    "logs": """
        SELECT split_part(request, ' ', 2) AS url, sum(bytes)
        FROM read_csv($files, header = false, delim = ' ', quote = '"',
            names = ['ip', 'ident', 'login', 'stamp', 'zone', 'request', 'status', 'bytes'])
        GROUP BY url""",
    "sort": """
        FROM read_csv($files, header = false, delim = '\t',
            columns = {key: 'VARCHAR', payload: 'VARCHAR'})
        ORDER BY key""",
}

if __name__ == "__main__":
    output = Path(os.environ["OUTPUT"])
    output.mkdir()
    with duckdb.connect(config={"threads": os.environ["CORES"]}) as database:
        database.execute(
            f"COPY ({QUERIES[sys.argv[1]]}) TO $part (FORMAT csv, DELIMITER '\t', HEADER false)",
            {"files": f"{os.environ['INPUT']}/*", "part": str(output / "part")},
        )
