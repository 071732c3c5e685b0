"""The columns that come from folders such as year=2026/."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sshmr.query.binder import Column
from sshmr.query.tables.options import Options
from sshmr.worker.sql.inference import Profiler, new_profile
from sshmr.worker.sql.quoting import literal

_FOLDER = re.compile(r"(?:^|/)([^/=]+)=([^/=]*)(?=/)")


def folder_columns(paths: Sequence[str]) -> dict[Column, str]:
    """Each column with its SQL over `path`. As in DuckDB, every path must have the same keys."""
    found = [dict(_FOLDER.findall(path)) for path in paths]
    if not found or any(folders.keys() != found[0].keys() for folders in found):
        return {}
    nulls = ["NULL", "__HIVE_DEFAULT_PARTITION__"]
    observer = Profiler({**Options().spelling, "nulls": nulls})
    columns = {}
    for key in sorted(found[0]):
        observer.texts(profile := new_profile(), (folders[key] for folders in found))
        types = [kind for kind in profile["fits"] or () if kind in ("bigint", "date")]
        type_name = types[0].upper() if types else "VARCHAR"
        pattern = literal(f"^(?:.*/)?{re.escape(key)}=([^/]*)/")
        text = f"url_decode(regexp_extract(path, {pattern}, 1))"
        value = f"nullif(nullif({text}, '{nulls[0]}'), '{nulls[1]}')::{type_name}"
        columns[Column(key, type_name)] = value
    return columns
