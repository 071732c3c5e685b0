"""The columns that come from folders such as year=2026/, by DuckDB's rules.

They count only if every path has the same keys. Of two folders with one key, the first counts.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column
from sshmr.worker.sql.quoting import literal

_FOLDER = re.compile(r"(?:^|[/\\])([^/\\=?\n]+)=([^/\\=?\n]*)(?=[/\\])")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DATE = r"\d{4}-\d\d?-\d\d?"
# DuckDB would also take 0x1f for a number, and drop the offset of a time. Those stay text.
_FORMS = {
    "BIGINT": r"0|-?[1-9]\d*",
    "DATE": _DATE,
    "TIMESTAMP": rf"{_DATE}[ T]\d\d:\d\d(:\d\d(\.\d{{1,6}})?)?Z?",
}


def folder_columns(
    binder: Binder, paths: Sequence[str], bases: Collection[str], is_asked: bool
) -> dict[Column, str]:
    """Returns each column with its SQL over `path`. Folders down to the `bases` do not count."""
    prefixes = sorted((f"{base}/" for base in bases if "=" in base), key=len, reverse=True)
    start = f"^(?:{'|'.join(map(re.escape, prefixes))})"
    found = {
        path: dict(reversed(_FOLDER.findall(re.sub(start, "", path))))
        for path in dict.fromkeys(path[: path.rfind("/") + 1] for path in paths)
    }
    first, keys = next(iter(found.items()), ("", dict[str, str]()))
    if odd := [path for path, folders in found.items() if folders.keys() != keys.keys()]:
        if not is_asked:
            return {}
        raise UsageError(
            f"the hive folders of {first} and of {odd[0]} have different keys",
            next="read those files as tables of their own, or give hive_partitioning = false",
        )
    columns: dict[Column, str] = {}
    for key in sorted(keys):
        if any(column.name.lower() == key.lower() for column in columns):
            continue
        type_name = _type(binder, {folders[key] for folders in found.values()})
        folder = literal(rf"(?:^|[/\\]){re.escape(key)}=([^/\\=?\n]*)[/\\]")
        text = f"regexp_extract(regexp_replace(path, {literal(start)}, ''), {folder}, 1)"
        columns[Column(key, type_name)] = _value(text, type_name)
    return columns


def _value(text: str, type_name: str) -> str:
    is_null = f"{text} = '{_NO_VALUE}'"
    if type_name != "VARCHAR":
        is_null += f" OR upper({text}) IN ('NULL', '')"
    return f"(CASE WHEN NOT ({is_null}) THEN url_decode({text}) END)::{type_name}"


def _type(binder: Binder, texts: Collection[str]) -> str:
    """Returns the first type that holds all the texts."""
    values = [text for text in texts if text != _NO_VALUE and text.upper() != "NULL"]
    listed = f"[{', '.join(map(literal, values))}]"
    for name, form in _FORMS.items():
        fits = values and all(re.fullmatch(form, value) for value in values)
        # The cast fails for too large a number, or 30 February.
        if fits and binder.value(f"TRY({listed}::{name}[]) IS NOT NULL"):
            return name
    return "VARCHAR"
