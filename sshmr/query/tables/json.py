"""The table of JSON objects."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import Any

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import InputTable, Parse, merged_profile
from sshmr.query.tables.options import canonical_type
from sshmr.query.tables.typed import (
    Conversion,
    inferred,
    reject_misfit,
)
from sshmr.worker.sql.inference import MOST_FIELDS, Profile
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.records import column_names
from sshmr.worker.sql.sample import Sample


class JsonTable(InputTable):
    kind = "json"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        profile = merged_profile(samples)
        self._given = {
            key: canonical_type(binder, written)
            for key, written in (self.options.columns or {}).items()
        }
        self._profiles = profile["fields"]
        self._has_objects = "object" in profile["kinds"] or bool(self._given)
        if not self._has_objects:
            self.columns_note = (
                f"no value in {self.label} is a JSON object; "
                "look for an empty file, or for a comment or title above the JSON"
            )
            self._keys: dict[str, str] = {}
            return [Column("json", "JSON")]
        keys = list(self._given or self._profiles)
        self._keys = dict(zip(column_names(keys), keys, strict=True))
        columns = []
        for column, key in self._keys.items():
            type_name = self._given.get(key) or self._type(self._profiles[key], is_nested=False)
            columns.append(Column(column, type_name))
            kinds = [] if self._given else self._profiles[key]["kinds"]
            if len(kinds) > 1:
                self.notes[column] = f"its JSON values are of several kinds ({', '.join(kinds)})"
                self.unordered[(column,)] = self.notes[column]
            elif kinds == ["text"] and type_name == "VARCHAR":
                self.notes[column] = "its values are in quotes: use try_cast or strptime"
        return columns

    def _scalar(self, profile: Profile, is_nested: bool) -> Conversion | None:
        if profile["kinds"] == ["boolean"]:
            return Conversion("BOOLEAN")
        if profile["kinds"] not in (["text"], ["number"]):
            return None
        conversion = inferred(profile, self.options.spelling)
        if conversion.type == "VARCHAR" and profile["kinds"] == ["number"]:
            return None
        if (
            is_nested
            and conversion.form
            and (conversion.form.format or "DECIMAL" in conversion.type)
        ):
            return Conversion("VARCHAR") if profile["kinds"] == ["text"] else None
        return conversion

    def _structure(self, profile: Profile) -> Any:
        """As json_transform takes it. Values of mixed kinds stay JSON."""
        if scalar := self._scalar(profile, is_nested=True):
            return scalar.type
        if profile["kinds"] == ["list"]:
            return [self._structure(profile["fields"][""])]
        if _is_struct(profile):
            return {key: self._structure(field) for key, field in profile["fields"].items()}
        return "JSON"

    def _type(self, profile: Profile, is_nested: bool) -> str:
        if scalar := self._scalar(profile, is_nested):
            return scalar.type
        if profile["kinds"] == ["list"]:
            return self._type(profile["fields"][""], is_nested=True) + "[]"
        if _is_struct(profile):
            fields = (
                f"{name(k)} {self._type(f, is_nested=True)}" for k, f in profile["fields"].items()
            )
            return f"STRUCT({', '.join(fields)})"
        return "JSON"

    def _scalar_value(self, value: str, profile: Profile, conversion: Conversion) -> str:
        """NULL where the JSON text `value` is of another kind or form."""
        text = f"{value}::VARCHAR"
        if profile["kinds"] == ["boolean"]:
            return f"CASE {text} WHEN 'true' THEN true WHEN 'false' THEN false END"
        if profile["kinds"] == ["text"]:
            bare = f"replace({text}, '\"', '')"
            inside = f"CASE WHEN contains({text}, '\\') THEN {value} ->> '$' ELSE {bare} END"
            text = f"CASE WHEN starts_with({text}, '\"') THEN {inside} END"
        elif conversion.type == "DOUBLE":  # only a whole number is still as it was written
            is_exact = f"strlen({text}) <= 15 OR regexp_matches({text}, '[.e]')"
            number = f"TRY_CAST({text} AS DOUBLE)"
            return f"CASE WHEN {is_exact} OR abs({number}) < {2**53} THEN {number} END"
        return conversion.value(text, self.options.spelling, self.is_certain)

    def _fits(self, value: str, profile: Profile, depth: int) -> str:
        """Whether a nested JSON value has the profile."""
        if scalar := self._scalar(profile, is_nested=True):
            test = f"{self._scalar_value(value, profile, scalar)} IS NOT NULL"
        elif profile["kinds"] == ["list"]:
            item = f"item{depth}"
            misfit = f"NOT {self._fits(item, profile['fields'][''], depth + 1)}"
            misfits = f"list_filter(json_extract({value}, '$[*]'), lambda {item}: {misfit})"
            test = f"starts_with({value}::VARCHAR, '[') AND len({misfits}) = 0"
        elif _is_struct(profile):
            tests = [f"starts_with({value}::VARCHAR, '{{')", _has_only(value, profile["fields"])]
            for key, field in profile["fields"].items():
                tests.append(
                    self._fits(f"json_extract({value}, {_pointer(key)})", field, depth + 1)
                )
            test = " AND ".join(tests)
        else:
            test = "true" if profile["kinds"] else "false"
        return f"(coalesce({value}::VARCHAR, 'null') = 'null' OR {test})"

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
        if not self.is_certain and not self._given and len(used) == len(self._keys):
            message = "a line has a key that the first lines lack"
            advice = "give the table sample_size = -1, which finds the keys of every line"
            parse.reject(
                f"NOT TRY({_has_only('line', self._profiles)})", "line", message, advice, ""
            )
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
            return conversion.value(f"({value} ->> '$')", self.options.spelling, False)
        profile = self._profiles[key]
        if scalar := self._scalar(profile, is_nested=False):
            reject_misfit(parse, is_lost, value, column, scalar)
            return self._scalar_value(value, profile, scalar)
        if not self.is_certain:
            conversion = Conversion(
                self._type(profile, is_nested=False), is_unseen=not profile["kinds"]
            )
            reject_misfit(parse, f"NOT {self._fits(value, profile, 0)}", value, column, conversion)
        structure = self._structure(profile)
        return (
            value
            if structure == "JSON"
            else f"json_transform({value}, {literal(json.dumps(structure))})"
        )


def _is_struct(profile: Profile) -> bool:
    """A struct's fields need names that differ in more than case."""
    keys = profile["fields"]
    is_named = len({key.lower() for key in keys if key}) == len(keys)
    return profile["kinds"] == ["object"] and 0 < len(keys) <= MOST_FIELDS and is_named


def _pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))


def _has_only(value: str, keys: Collection[str]) -> str:
    return f"list_has_all([{', '.join(map(literal, keys))}]::VARCHAR[], json_keys({value}))"
