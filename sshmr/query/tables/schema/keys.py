"""The columns of tables whose records name their own: JSON and logfmt.

A key that the sample lacks matters where the query takes all columns, or has a name that the key
would answer to. Names have no case in SQL, so `Level` is such a key beside `level`.
"""

import re
from collections.abc import Mapping, Sequence

from sshmr.errors import UsageError
from sshmr.query.tables.base import InputTable, Parse
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.records import column_names


def keys_by_column(table: InputTable, keys: Sequence[str]) -> dict[str, str]:
    """Names columns or fields as DuckDB does, and refuses a name that two keys answer to."""
    columns = dict(zip(column_names(keys), keys, strict=True))
    names = table.usage.names
    for column, key in columns.items():
        if column != key and key.lower() in names and column.lower() not in names:
            first = next(other for other in columns if other.lower() == key.lower())
            raise UsageError(
                f"{table.label} has the keys {first} and {key}, which are one name in SQL",
                next=f"the second is called {name(column)}: "
                f"write coalesce({name(first)}, {name(column)}) for both, or name both",
            )
    return columns


def reject_new_keys(
    table: InputTable,
    parse: Parse,
    keys: Mapping[str, str],
    absences: Mapping[str, str],
    keys_of_line: str,
) -> None:
    """Stops a map at a key that could change the answer.

    `absences` has, for each used column, the SQL that tells that a line lacks it.
    """
    if table.is_certain:
        return
    usage, known = table.usage, f"[{', '.join(map(literal, keys.values()))}]::VARCHAR[]"
    if usage.picks_unnamed or (usage.has_unnamed and keys.keys() <= dict(table.used).keys()):
        test = f"NOT list_has_all({known}, {keys_of_line})"
    else:
        unknown = sorted(usage.bare - set(map(str.lower, keys)))
        suspects = {word: _may_have(table, word) for word in unknown}
        for column, is_absent in absences.items():
            word = keys[column].lower()
            suspects[word] = f"CASE WHEN {is_absent} THEN {_may_have(table, word)} END"
        if not suspects:
            return
        names = ", ".join(map(literal, suspects))
        is_new = f"lower(key) IN ({names}) AND NOT list_contains({known}, key)"
        new = f"list_filter({keys_of_line}, lambda key: {is_new})"
        test = f"CASE WHEN {' OR '.join(suspects.values())} THEN len({new}) > 0 END"
    fix = "give the table sample_size = -1, which finds the keys of every line"
    parse.reject(test, "line", "a line has a key that the first lines lack", fix, "")


def _may_have(table: InputTable, key: str) -> str:
    """Returns a quick test for the key's last letters. A writer may have escaped any others."""
    ending = re.sub(r"(?s).*[^a-z0-9_]", "", key) + ('"' if table.kind == "json" else "")
    return f"contains(lower(line), '{ending}')"
