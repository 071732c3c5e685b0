"""The columns that come from folders such as year=2026/, by DuckDB's rules.

They count only if every path has the same keys. Of two folders with one key, the first counts.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.tables.options import Options, canonical_type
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
    binder: Binder, options: Options, paths: Sequence[str], bases: Collection[str]
) -> dict[Column, str]:
    """Returns each column with its SQL over `path`. Folders down to the `bases` do not count."""
    prefixes = sorted((f"{base}/" for base in bases if "=" in base), key=len, reverse=True)
    start = f"^(?:{'|'.join(map(re.escape, prefixes))})"
    found = {
        path: dict(reversed(_FOLDER.findall(re.sub(start, "", path))))
        for path in dict.fromkeys(path[: path.rfind("/") + 1] for path in paths)
    }
    first, keys = next(iter(found.items()), ("", dict.fromkeys(options.hive_types, "")))
    if odd := [path for path, folders in found.items() if folders.keys() != keys.keys()]:
        if not options.wants_hive:
            return {}
        raise UsageError(
            f"the hive folders of {first} and of {odd[0]} have different keys",
            next="read those files as tables of their own, or give hive_partitioning = false",
        )
    if unknown := options.hive_types.keys() - keys.keys():
        raise UsageError(f"hive_types names {min(unknown)}, but no folder is {min(unknown)}=…")
    columns: dict[Column, str] = {}
    for key in sorted(keys):
        if any(column.name.lower() == key.lower() for column in columns):
            continue
        texts = {folders[key] for folders in found.values()}
        type_name = _type(binder, options, key, texts)
        folder = literal(rf"(?:^|[/\\]){re.escape(key)}=([^/\\=?\n]*)[/\\]")
        text = f"regexp_extract(regexp_replace(path, {literal(start)}, ''), {folder}, 1)"
        columns[Column(key, type_name)] = _value(text, type_name)
    return columns


def _value(text: str, type_name: str) -> str:
    is_null = f"{text} = '{_NO_VALUE}'"
    if type_name != "VARCHAR":
        is_null += f" OR upper({text}) IN ('NULL', '')"
    return f"(CASE WHEN NOT ({is_null}) THEN url_decode({text}) END)::{type_name}"


def _type(binder: Binder, options: Options, key: str, texts: Collection[str]) -> str:
    """Returns the type that `hive_types` gives, or else the first that holds all the texts."""
    values = [text for text in texts if text != _NO_VALUE and text.upper() != "NULL"]
    types = [name for name, form in _FORMS.items() if all(re.fullmatch(form, v) for v in values)]
    if given := options.hive_types.get(key):
        types = [canonical_type(binder, given)]
    listed = f"[{', '.join(map(literal, texts))}]::VARCHAR[]"
    for type_name in types if given or (values and options.hive_types_autocast) else ():
        try:
            binder.value(f"list_transform({listed}, lambda t: {_value('t', type_name)})")
            return type_name
        except Rejected as error:  # too large a number, or 30 February
            if given:
                raise UsageError(f"hive_types does not fit {key}: {error.summary}") from None
    return "VARCHAR"
