"""The SQL that sshmr and DuckDB both run. {files} is the pattern of the input."""

DUCKDB = {
    "words": """
        SELECT word, count(*) FROM (
            SELECT unnest(string_split(line, ' ')) AS word
            FROM read_csv('{files}', header = false, delim = '\t', columns = {{line: 'VARCHAR'}})
        ) GROUP BY word""",
    "logs": """
        SELECT split_part(request, ' ', 2) AS url, sum(bytes)
        FROM read_csv('{files}', header = false, delim = ' ', quote = '\\"',
            names = ['ip', 'ident', 'login', 'stamp', 'zone', 'request', 'status', 'bytes'])
        GROUP BY url""",
    "sort": """
        FROM read_csv('{files}', header = false, delim = '\t',
            columns = {{key: 'VARCHAR', payload: 'VARCHAR'}})
        ORDER BY key""",
    "sales-csv": "SELECT city, count(*), sum(amount) FROM read_csv('{files}') GROUP BY city",
    "sales-jsonl": "SELECT city, count(*), sum(amount) FROM read_json('{files}') GROUP BY city",
}
SSHMR = DUCKDB | {
    "words": """
        SELECT word, count(*) FROM (
            SELECT unnest(string_split(line, ' ')) AS word FROM read_lines('{files}')
        ) GROUP BY word""",
    "logs": "SELECT url, sum(bytes) FROM read_access_log('{files}') GROUP BY url",
    "tiny": "SELECT count(*) FROM read_lines('{files}')",
}
