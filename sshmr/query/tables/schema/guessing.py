"""Finds columns and types that a query binds with, where the files leave them open.

An empty log has no keys, and a column without values has no type. Any choice then gives the same
answer, so an alert need not fail when all is well. DuckDB reports one mistake at a time. The search
tries each choice that changes the report, depth first.
"""

import re
from collections.abc import Callable, Sequence

from sshmr.query.binder import Rejected
from sshmr.query.tables.base import ANY_TYPE, InputTable

_MOST_STEPS = 60

Guesses = dict[InputTable, dict[str, str]]  # types by column


def bind_by_guessing(
    tables: Sequence[InputTable], bind: Callable[[Guesses], None]
) -> Rejected | None:
    """Calls `bind` until it succeeds, or returns what it raised with the most guesses."""
    errors: dict[tuple[str, object], tuple[int, Rejected]] = {}  # with their numbers of guesses
    pending: list[Guesses] = [{table: {} for table in tables}]
    while pending and len(errors) < _MOST_STEPS:
        guesses = pending.pop()
        try:
            bind(guesses)
        except Rejected as error:
            report = error.summary.partition("\n")[0], error.fields.get("position")
            if report in errors:
                continue
            errors[report] = sum(map(len, guesses.values())), error
            for table in reversed(tables):
                for column, type_name in reversed(_choices(table, report[0])):
                    pending.append({**guesses, table: {**guesses[table], column: type_name}})
        else:
            return None
    return max(errors.values(), key=lambda found: found[0])[1]


def _choices(table: InputTable, message: str) -> list[tuple[str, str]]:
    """Returns the columns, or new types for columns, that might answer DuckDB's message."""
    missing = [n for n in re.findall(r'"([^"]+)"', message) if n.lower() in table.usage.names]
    new = [(n, ANY_TYPE[0]) for n in missing[-1:] if table.is_empty and n not in table.open_types]
    named = [column for column in table.open_types if column.lower() in table.usage.names]
    return new + [(column, type_name) for column in named for type_name in table.open_types[column]]
