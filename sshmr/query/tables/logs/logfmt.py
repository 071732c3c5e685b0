"""`read_logfmt`: lines of key=value pairs."""

from collections.abc import Collection, Sequence

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import Parse
from sshmr.query.tables.logs.lines import OTHER_FORMAT, decode_escapes
from sshmr.query.tables.typed import TextTable
from sshmr.worker.sql.inference import merged, merged_fields
from sshmr.worker.sql.model import RAW
from sshmr.worker.sql.quoting import literal
from sshmr.worker.sql.sample import Sample

# A value is quoted, or runs to the next space. A single quote may also be an apostrophe, so it
# opens a value only if one before a space closes it. A colour code would change a key or a value.
_VALUE = r""""(?:[^"\\]|\\.)*"|'(?:[^\\]|\\.)*?'|(?:[^\s"\x1b][^\s\x1b]*)?"""
_PAIR = rf'[^\s="\x1b]+(?:=(?:{_VALUE}))?\s'  # so a line needs a space at its end
_PAIRS = f"regexp_extract_all(line || ' ', {literal(_PAIR)})"
_PAIRS_OF = "list_filter(pairs, lambda one: starts_with(one, {} || '='))"
_IS_QUOTED = """starts_with({0}, '"') OR {0} LIKE '''%'''"""
_KEYS = "list_transform(pairs, lambda pair: split_part(pair[:-2], '=', 1))"
# Single quotes can be paired in several ways, of which only that of `pairs` counts.
_IS_PAIRS = rf"""(contains(line, '=') AND CASE WHEN contains(line, '=''')
    THEN regexp_full_match(regexp_replace(line || ' ', {literal(_PAIR)}, '', 'g'), '\s*')
    ELSE regexp_full_match(line || ' ', {literal(f"(?:{_PAIR}|[[:space:]])*")}) END)"""


class LogfmtTable(TextTable):
    kind = "logfmt"

    def cells_query(self) -> str:
        parse = Parse(f"FROM (FROM (SELECT *, {_PAIRS} AS pairs FROM {RAW}) WHERE {_IS_PAIRS})")
        parse.add(pair="unnest(pairs)", n="generate_subscripts(pairs, 1)")
        parse.add(name="split_part(pair[:-2], '=', 1)")
        parse.add(raw="CASE WHEN contains(pair, '=') THEN pair[len(name) + 2:-2] END")
        has_value = f"len({_PAIRS_OF.format('name')}) > 0"
        alone = f"WHEN raw IS NULL THEN CASE WHEN {has_value} THEN '' ELSE 'true' END"
        text = f"CASE {alone} WHEN {_IS_QUOTED.format('raw')} THEN raw[2:-2] ELSE raw END"
        order = "ORDER BY min(row << 24 | n)"
        return f"SELECT name, list(DISTINCT {text}) AS texts {parse.sql} GROUP BY name {order}"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        fields = merged_fields(sample["columns"] for sample in samples)
        if isinstance(self.options.types, dict):  # which may name keys that the sample lacks
            known = {key.lower() for key in fields}
            fields.update({k: merged() for k in self.options.types if k.lower() not in known})
        self._keys = self.keys_by_column(list(fields))
        return self.typed_columns(binder, {name: fields[key] for name, key in self._keys.items()})

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.skip_blank_lines()
        parse.add(pairs=_PAIRS)
        fault = "a line is not made of key=value pairs, or has colour codes"
        parse.reject_line(f"NOT {_IS_PAIRS}", fault, OTHER_FORMAT)
        keys = [self._keys[column] for column in used]
        parse.add(**{f"found{n}": _PAIRS_OF.format(literal(key)) for n, key in enumerate(keys)})
        parse.add(**{f"raw{n}": f"found{n}[1][{len(key) + 2}:-2]" for n, key in enumerate(keys)})
        parse.add(**{f"inside{n}": f"raw{n}[2:-2]" for n in range(len(keys))})
        absences = {column: f"raw{n} IS NULL" for n, column in enumerate(used)}
        self.reject_new_keys(parse, absences, _KEYS)
        values = {}
        for n, (column, key) in enumerate(zip(used, keys, strict=True)):
            differ = f"CASE WHEN len(found{n}) > 1 THEN list_unique(found{n}) > 1 END"
            fix = "if one is part of a message without quotes, pick the other with read_regex"
            parse.reject_line(differ, f"a line gives the key {key} different values", fix)
            # A key alone is true, unless it also has a value.
            alone = f"contains(line, {literal(key)}) AND list_contains({_KEYS}, {literal(key)})"
            values[column] = f"""CASE WHEN raw{n} IS NULL THEN CASE WHEN {alone} THEN 'true' END
        WHEN {_IS_QUOTED.format(f"raw{n}")} THEN {decode_escapes(f"inside{n}")}
        ELSE raw{n} END"""
        return values
