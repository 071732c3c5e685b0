"""What the readers of logs do in Python. The SQL that parses them is in `query/tables/logs`."""
