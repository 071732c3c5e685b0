"""The table of JSON objects."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import Parse
from sshmr.query.tables.options import canonical_type
from sshmr.query.tables.schema.text import ITEMS, VALUES, Doubt, FieldPath, Use, names_in
from sshmr.query.tables.typed import Conversion, InferredTable, given_conversion, reject_misfit
from sshmr.worker.sql.inference import MOST_FIELDS, Profile, merged, merged_fields
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.records import column_names
from sshmr.worker.sql.sample import Sample

_MOST_SEARCHES = 16  # of a line, past which a second parse costs about as little


class _Schema(NamedTuple):
    """The type of the JSON values at one path. With only kinds, they stay JSON."""

    type: str
    kinds: list[str]
    conversion: Conversion | None = None
    fields: Sequence[tuple[str, str, "_Schema"]] = ()  # a struct's names and keys
    item: "_Schema | None" = None  # of a list or a map


class JsonTable(InferredTable):
    kind = "json"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        if given := self.options.columns:
            self._keys = dict(zip(column_names(list(given)), given, strict=True))
            types = {c: canonical_type(binder, given[key]) for c, key in self._keys.items()}
            self._schemas = {c: self._given(binder, type_name) for c, type_name in types.items()}
            return [Column(*entry) for entry in types.items()]
        profiles = merged_fields(sample["columns"] for sample in samples)
        self._keys = self.keys_by_column(list(profiles))
        self._schemas = {c: self._schema((c,), profiles[key]) for c, key in self._keys.items()}
        for column in (c for c in self._keys if c.lower() in self.usage.as_json):
            self._note_numbers((column,), profiles[self._keys[column]])
        return [Column(column, schema.type) for column, schema in self._schemas.items()]

    def _given(self, binder: Binder, type_: str) -> _Schema:
        """Returns the schema of a type that the query gives, whose parts DuckDB names."""
        kinds = ["list" if type_.endswith("]") else "object"]
        if type_.endswith("]") or type_.startswith("MAP"):
            items = f"NULL::{type_}" if kinds == ["list"] else f"map_values(NULL::{type_})"
            item = self._given(binder, binder.describe(f"SELECT unnest({items})")[0].type)
            return _Schema(type_, kinds, item=item)
        if type_.startswith("STRUCT"):
            fields = binder.describe(f"SELECT unnest(NULL::{type_})")
            return _Schema(type_, kinds, fields=[(n, n, self._given(binder, t)) for n, t in fields])
        conversion = None if type_ == "JSON" else given_conversion(type_, self.options.spelling)
        return _Schema(type_, ["text", "number"], conversion)

    def _note_numbers(self, path: FieldPath, profile: Profile) -> None:
        """Notes the numbers below a path, of which JSON's functions would make text."""
        fields = profile["fields"]
        fields = {VALUES: merged(fields.values())} if len(fields) > MOST_FIELDS else fields
        for key, field in fields.items():
            self._note_numbers(inner := (*path, key or ITEMS), field)
            if "number" in field["kinds"]:
                rounds = Use.NONE if "bigint" in (field["fits"] or ()) else Use.CONVERSION
                why = "-> and ->> give no number: cast it, as in (column ->> 'key')::DOUBLE"
                self.doubts.setdefault(inner, Doubt(why, Use.ORDER | rounds, is_extracted=True))

    def _schema(self, path: FieldPath, profile: Profile) -> _Schema:
        """Chooses the type at a path. Strings beside other values are text, so that they compare.

        They stay JSON only where the query takes the others apart, or asks for JSON.
        """
        kinds, fields = profile["kinds"], profile["fields"]
        names = [step.lower() for step in names_in(path)]
        is_asked = not self.usage.as_json.isdisjoint(names)
        if kinds == ["list"]:
            item = self._schema((*path, ITEMS), fields[""])
            return _Schema(f"{item.type}[]", kinds, item=item)
        if kinds == ["object"] and (len(fields) > MOST_FIELDS or {"", ITEMS, VALUES} & set(fields)):
            item = self._schema((*path, VALUES), merged(fields.values()))
            return _Schema(f"MAP(VARCHAR, {item.type})", kinds, item=item)
        if kinds == ["object"] and not fields:
            return _Schema("JSON", [])  # {} is all that is known to fit
        has_twins = len(set(map(str.lower, fields))) < len(fields)
        if kinds == ["object"] and not (has_twins and is_asked):
            keys = self.keys_by_column(list(fields)).items()
            members = [(n, key, self._schema((*path, n), fields[key])) for n, key in keys]
            types = ", ".join(f"{name(n)} {member.type}" for n, _, member in members)
            return _Schema(f"STRUCT({types})", kinds, fields=members)
        if kinds == ["boolean"]:
            return _Schema("BOOLEAN", kinds, Conversion("BOOLEAN"))
        if kinds in ([], ["text"]) or (kinds == ["number"] and profile["fits"]):
            conversion = self.infer(path, profile)
            return _Schema(conversion.type, kinds, conversion)
        unsafe, listed = Use.ORDER | Use.CONVERSION, ", ".join(kinds)
        is_apart = names[-1] in self.usage.taken_apart and not {"object", "list"}.isdisjoint(kinds)
        if "text" not in kinds or is_asked or is_apart:
            why = f"its values stay JSON ({listed}): cast what you take from it"
            self.doubts[path] = Doubt(why, unsafe, is_json=True)
            return _Schema("JSON", kinds)
        if VALUES not in path:
            return _Schema("VARCHAR", kinds, self.infer(path, {**profile, "fits": []}))
        # However many words the map has, one key may have only numbers.
        self.doubts[path] = Doubt(f"its keys have values of several kinds ({listed}): cast", unsafe)
        return _Schema("VARCHAR", kinds, Conversion("VARCHAR"))

    def _scalar(self, text: str, kinds: list[str], conversion: Conversion) -> str:
        """Returns the value for the `_text` of a JSON value, or NULL for another kind or form."""
        if kinds == ["boolean"]:
            return f"CASE {text} WHEN 'true' THEN true WHEN 'false' THEN false END"
        if conversion.type == "DOUBLE" and not conversion.is_given:
            # Only a whole number is still as it was written.
            is_exact = f"strlen({text}) <= 15 OR regexp_matches({text}, '[.e]')"
            number = f"TRY_CAST({text} AS DOUBLE)"
            return f"CASE WHEN {is_exact} OR abs({number}) < {2**53} THEN {number} END"
        return conversion.value(text, self)

    def _read_each(self, values: str, schema: _Schema) -> str:
        """Returns the SQL that converts a list of JSON values, or fails for one that does not fit.

        All the fields of a value are extracted at once, to the list `parts`. A lambda for each
        struct would be simpler, but each level of lambdas doubles DuckDB's time to bind them.
        """
        pointers: list[str] = []
        read = self._read("", schema, pointers)
        parts = f"[one] || {_extracted('one', pointers[1:])}" if pointers[1:] else "[one]"
        extracted = f"list_transform({values}, lambda one: {parts})"
        return f"list_transform({extracted}, lambda parts: {read})"

    def _read(self, pointer: str, schema: _Schema, pointers: list[str]) -> str:
        """Returns the SQL that converts one of the `parts`, and adds the pointers that it needs."""
        pointers.append(pointer)
        value = f"parts[{len(pointers)}]"
        text, fits = f"{value}::VARCHAR", "true"
        if schema.conversion:
            read = self._scalar(_text(value, schema.kinds), schema.kinds, schema.conversion)
        elif schema.item:
            mark, items = ("[", "$[*]") if schema.kinds == ["list"] else ("{", "$.*")
            read = self._read_each(f"json_extract({value}, '{items}')", schema.item)
            read = read if mark == "[" else f"map(json_keys({value}), {read})"
            fits = f"{text} ^@ '{mark}'"
        elif schema.fields:
            members = ", ".join(
                f"{name(field)} := {self._read(pointer + _pointer(key), member, pointers)}"
                for field, key, member in schema.fields
            )
            keys = ", ".join(literal(key) for _, key, _ in schema.fields)
            read = f"struct_pack({members})"
            found = f"json_keys({value})"
            if self.options.columns:  # which need not name every key
                found = f"list_filter({found}, lambda key: key IN ({keys}))"
            fits = f"{text} ^@ '{{' AND len(list_intersect([{keys}], {found})) = len({found})"
        else:
            read, fits = value, "true" if "text" in schema.kinds else f"NOT {text} ^@ '\"'"
            fits = fits if schema.kinds else f"{text} = '{{}}'"
        if not self.is_certain or self.options.columns or schema.fields:
            failure = f"CASE WHEN ('?' || {text})::BOOLEAN THEN NULL END"
            read = f"coalesce(CASE WHEN {fits} THEN {read} END, {failure})"
        return f"CASE WHEN {text} <> 'null' THEN {read} END"

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.skip_blank_lines()
        pointers = [_pointer(self._keys[column]) for column in used] or ["/"]
        parse.add(found=f"TRY({_extracted('line', pointers)})")
        mended = r"regexp_replace(line, '\\u[dD][89a-fA-F]\w\w', '?', 'g')"
        fault = r"a line has half of a surrogate pair, such as \udcff, which is no character"
        fix = "have the writer replace bytes that are not UTF-8"
        parse.reject_line(f"CASE WHEN found IS NULL THEN json_valid({mended}) END", fault, fix)
        is_object = "(starts_with(line, '{') OR regexp_matches(line, '^\\s*\\{'))"
        fix = "put one whole object on each line, with no comment or title above them"
        parse.reject_line(f"found IS NULL OR NOT {is_object}", "a line is not a JSON object", fix)
        if keys := [self._keys[column] for column in used]:
            # For a few keys, a search spares a second parse. A writer may have escaped the rest.
            ends = (re.split(r"(?a)\W", key)[-1] for key in keys)
            twice = " OR ".join(f"""line LIKE '%{end}"%{end}"%'""" for end in ends)
            listed = ", ".join(map(literal, keys))
            found = f"list_filter(json_keys(line), lambda key: key IN ({listed}))"
            may_repeat = twice if len(keys) <= _MOST_SEARCHES else "true"
            parse.add(named=f"CASE WHEN {may_repeat} THEN TRY({found}) END")
            is_repeated = "len(named) > list_unique(named)"
            parse.reject_line(is_repeated, "a line has a key twice", "repair it")
        if not self.options.columns:
            absences = {column: f"found[{index}] IS NULL" for index, column in enumerate(used, 1)}
            self.reject_new_keys(parse, absences, "TRY(json_keys(line))")
        labels = {column: f"j{index}" for index, column in enumerate(used, 1)}
        present = "CASE WHEN found[{0}]::VARCHAR <> 'null' THEN found[{0}] END".format
        parse.add(**{label: present(label[1:]) for label in labels.values()})
        parse.add(**{f"{j}v": self._value(parse, column, j) for column, j in labels.items()})
        parse.values.update({column: f"{label}v" for column, label in labels.items()})

    def _value(self, parse: Parse, column: str, value: str) -> str:
        """Returns the SQL of a column from that of its JSON, and adds the check for a misfit."""
        schema, is_given = self._schemas[column], bool(self.options.columns)
        if self.is_certain and not (is_given or schema.conversion):  # nothing else can be amiss
            is_lost = f"{value}v IS NULL AND {value} IS NOT NULL"
            parse.reject_line(is_lost, f"an object in {column} has a key twice", "repair the line")
        reject_misfit(parse, value, column, Conversion(schema.type, is_given=is_given))
        if not schema.conversion:
            return f"TRY({self._read_each(f'[{value}]', schema)}[1])"
        parse.add(**{f"{value}t": _text(value, schema.kinds)})
        return self._scalar(f"{value}t", schema.kinds, schema.conversion)


def _text(value: str, kinds: list[str]) -> str:
    """Returns a JSON value as text. It has no quotes where strings are among the kinds."""
    text = f"{value}::VARCHAR"
    if kinds == ["text"]:
        bare = f"replace({text}, '\"', '')"
        inside = f"CASE WHEN contains({text}, '\\') THEN {value} ->> '$' ELSE {bare} END"
        return f"CASE WHEN starts_with({text}, '\"') THEN {inside} END"
    return f"({value} ->> '$')" if "text" in kinds else text


def _extracted(value: str, pointers: Sequence[str]) -> str:
    return f"json_extract({value}, [{', '.join(map(literal, pointers))}])"


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
