"""The table of JSON objects."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import Parse, merged_profile
from sshmr.query.tables.options import canonical_type
from sshmr.query.tables.schema.keys import keys_by_column, reject_new_keys
from sshmr.query.tables.typed import Conversion, InferredTable, reject_misfit
from sshmr.worker.sql.inference import MOST_FIELDS, Profile
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.records import column_names
from sshmr.worker.sql.sample import Sample

_READ_BY_DUCKDB = ("BOOLEAN", "BIGINT", "HUGEINT", "DOUBLE", "VARCHAR")


class _Schema(NamedTuple):
    """The type of the JSON values at one path. Without a conversion or fields they stay JSON."""

    kinds: list[str]
    conversion: Conversion | None
    fields: dict[str, _Schema]  # a list's items are under ""

    @property
    def type(self) -> str:
        if "" in self.fields:
            return self.fields[""].type + "[]"
        if self.fields:
            return f"STRUCT({', '.join(f'{name(k)} {f.type}' for k, f in self.fields.items())})"
        return self.conversion.type if self.conversion else "JSON"

    @property
    def is_plain(self) -> bool:
        """Whether json_transform gives the values by itself."""
        is_read = not self.conversion or self.conversion.type in _READ_BY_DUCKDB
        return is_read and all(field.is_plain for field in self.fields.values())

    @property
    def structure(self) -> Any:
        """As json_transform takes it."""
        if "" in self.fields:
            return [self.fields[""].structure]
        fields = {key: field.structure for key, field in self.fields.items()}
        return fields or (self.type if self.is_plain else "JSON")


class JsonTable(InferredTable):
    kind = "json"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        profile = merged_profile(samples)
        self._given = {
            key: canonical_type(binder, written)
            for key, written in (self.options.columns or {}).items()
        }
        self._has_objects = "object" in profile["kinds"] or bool(self._given)
        if not self._has_objects:
            self.columns_note = (
                f"no value in {self.label} is a JSON object; "
                "look for a comment or title above the JSON"
            )
            self.is_undecided = True
            return [Column("json", "JSON")] if profile["kinds"] else []
        if self._given:
            self._keys = dict(zip(column_names(list(self._given)), self._given, strict=True))
            return [Column(column, self._given[key]) for column, key in self._keys.items()]
        self._keys = keys_by_column(self, list(profile["fields"]))
        self._schemas = {c: self._schema((c,), profile["fields"][k]) for c, k in self._keys.items()}
        return [Column(column, schema.type) for column, schema in self._schemas.items()]

    def _schema(self, path: tuple[str, ...], profile: Profile) -> _Schema:
        """Where strings stand beside other values, all are text, so that the strings compare."""
        kinds, fields = profile["kinds"], profile["fields"]
        if kinds == ["list"] or _is_struct(profile):
            return _Schema(kinds, None, {k: self._schema((*path, k), f) for k, f in fields.items()})
        if kinds == ["boolean"]:
            return _Schema(kinds, Conversion("BOOLEAN"), {})
        if kinds in ([], ["text"]) or (kinds == ["number"] and profile["fits"]):
            return _Schema(kinds, self.infer(path, profile), {})
        if "text" in kinds and path[-1].lower() not in self.usage.taken_apart:
            return _Schema(kinds, self.infer(path, {**profile, "fits": []}), {})
        if kinds == ["object"] and not fields:
            kinds = []  # {} is all that is known to fit
        why = f"its values stay JSON ({', '.join(profile['kinds'])}): cast what you take from it"
        self.notes[".".join(filter(None, path))] = self.unordered[path] = why
        return _Schema(kinds, None, {})

    def _scalar_value(self, text: str, kinds: list[str], conversion: Conversion) -> str:
        """NULL where the `_text` of a JSON value is of another kind or form."""
        if kinds == ["boolean"]:
            return f"CASE {text} WHEN 'true' THEN true WHEN 'false' THEN false END"
        if conversion.type == "DOUBLE":  # only a whole number is still as it was written
            is_exact = f"strlen({text}) <= 15 OR regexp_matches({text}, '[.e]')"
            number = f"TRY_CAST({text} AS DOUBLE)"
            return f"CASE WHEN {is_exact} OR abs({number}) < {2**53} THEN {number} END"
        return conversion.value(text, self)

    def _fits(self, value: str, schema: _Schema, depth: int) -> str:
        """Whether a nested JSON value leaves the schema as it is."""
        if schema.conversion:
            text = _text(value, schema.kinds)
            test = f"{self._scalar_value(text, schema.kinds, schema.conversion)} IS NOT NULL"
        elif "" in schema.fields:
            item = f"item{depth}"
            misfit = f"NOT {self._fits(item, schema.fields[''], depth + 1)}"
            misfits = f"list_filter(json_extract({value}, '$[*]'), lambda {item}: {misfit})"
            test = f"starts_with({value}::VARCHAR, '[') AND len({misfits}) = 0"
        elif schema.fields:
            keys = f"[{', '.join(map(literal, schema.fields))}]"
            tests = [
                f"starts_with({value}::VARCHAR, '{{') AND list_has_all({keys}, json_keys({value}))"
            ]
            for key, field in schema.fields.items():
                tests.append(
                    self._fits(f"json_extract({value}, {_pointer(key)})", field, depth + 1)
                )
            test = " AND ".join(tests)
        elif not schema.kinds:
            test = f"{value}::VARCHAR = '{{}}'"
        else:
            test = "true" if "text" in schema.kinds else f"json_type({value}) <> 'VARCHAR'"
        return f"(coalesce({value}::VARCHAR, 'null') = 'null' OR {test})"

    def _completed(self, value: str, schema: _Schema, depth: int) -> str:
        """Converts what json_transform has left as JSON, such as the times in a struct."""
        if schema.is_plain:
            return value
        if schema.conversion:
            return self._scalar_value(_text(value, schema.kinds), schema.kinds, schema.conversion)
        if "" in schema.fields:
            item = self._completed(f"item{depth}", schema.fields[""], depth + 1)
            return f"list_transform({value}, lambda item{depth}: {item})"
        fields = (
            f"{name(key)} := {self._completed(f'{value}[{literal(key)}]', field, depth)}"
            for key, field in schema.fields.items()
        )
        return f"CASE WHEN {value} IS NOT NULL THEN struct_pack({', '.join(fields)}) END"

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.skip_blank_lines()
        fix = "put one whole value on each line"
        if not self._has_objects:
            parse.add(is_json="json_valid(line)")
            parse.reject_line("NOT is_json", "a line is not JSON", fix)
            parse.values["json"] = "CASE WHEN is_json THEN line END"
            return
        pointers = ", ".join([_pointer(self._keys[column]) for column in used] or ["'/'"])
        parse.add(found=f"TRY(json_extract(line, [{pointers}]))")
        is_object = "(starts_with(line, '{') OR regexp_matches(line, '^\\s*\\{'))"
        parse.reject_line(f"found IS NULL OR NOT {is_object}", "a line is not a JSON object", fix)
        if not self._given:
            absences = {column: f"found[{index}] IS NULL" for index, column in enumerate(used, 1)}
            reject_new_keys(self, parse, self._keys, absences, "TRY(json_keys(line))")
        labels = {column: f"j{index}" for index, column in enumerate(used, 1)}
        present = "CASE WHEN found[{0}]::VARCHAR <> 'null' THEN found[{0}] END".format
        parse.add(**{label: present(label[1:]) for label in labels.values()})
        parse.add(**{f"{j}v": self._value(parse, column, j) for column, j in labels.items()})
        parse.values.update({column: f"{label}v" for column, label in labels.items()})

    def _value(self, parse: Parse, column: str, value: str) -> str:
        key = self._keys[column]
        is_lost = f"{value}v IS NULL AND {value} IS NOT NULL"
        if given := self._given.get(key):
            conversion = Conversion(given, is_given=True)
            reject_misfit(parse, is_lost, value, column, conversion)
            if given == "JSON" or given.endswith("]") or given.startswith(("STRUCT", "MAP")):
                return f"TRY(json_transform({value}, {literal(json.dumps(given))}))"
            return conversion.value(f"({value} ->> '$')", self)
        schema = self._schemas[column]
        if schema.conversion:
            reject_misfit(parse, is_lost, value, column, schema.conversion)
            parse.add(**{f"{value}t": _text(value, schema.kinds)})
            return self._scalar_value(f"{value}t", schema.kinds, schema.conversion)
        if not self.is_certain:
            misfits = f"NOT {self._fits(value, schema, 0)}"
            reject_misfit(parse, misfits, value, column, Conversion(schema.type))
        if not schema.fields:
            return value
        read = f"json_transform({value}, {literal(json.dumps(schema.structure))})"
        parse.add(**{f"{value}t": read})
        return self._completed(f"{value}t", schema, 0)


def _text(value: str, kinds: list[str]) -> str:
    """Returns a JSON value as text. It has no quotes where strings are among the kinds."""
    text = f"{value}::VARCHAR"
    if kinds == ["text"]:
        bare = f"replace({text}, '\"', '')"
        inside = f"CASE WHEN contains({text}, '\\') THEN {value} ->> '$' ELSE {bare} END"
        return f"CASE WHEN starts_with({text}, '\"') THEN {inside} END"
    return f"({value} ->> '$')" if "text" in kinds else text


def _is_struct(profile: Profile) -> bool:
    """A struct's fields need names that differ in more than case."""
    keys = profile["fields"]
    is_named = len({key.lower() for key in keys if key}) == len(keys)
    return profile["kinds"] == ["object"] and 0 < len(keys) <= MOST_FIELDS and is_named


def _pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))
