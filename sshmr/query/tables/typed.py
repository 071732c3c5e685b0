"""Tables whose cells are texts, and the SQL that turns each text into its value."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import ANY_TYPE, InputTable, Parse
from sshmr.query.tables.options import canonical_type
from sshmr.query.tables.schema import times
from sshmr.query.tables.schema.text import FieldPath, doubt_about, names_in, stays_harmless
from sshmr.worker.logs import stamps
from sshmr.worker.sql import inference
from sshmr.worker.sql.inference import FORMS, Form, Profile, Spelling, given_form, plain_numbers
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.records import column_names

_EXACT = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL\(.*\)")
_NUMERIC = re.compile(rf"{_EXACT.pattern}|DOUBLE|FLOAT")
# In a log, the version 3.10 is not 3.1, and 1234e56 is a commit.
_PADDED, _BARE_EXPONENT = r"\.\d+0\b", r"(?:^|[ -])\d+e\d"


class Conversion(NamedTuple):
    """How the texts of a column or a field become its values."""

    type: str
    form: Form | None = None
    is_given: bool = False
    # Gives the test that a value past the sample leaves the schema and the doubts as they are.
    is_usual: Callable[[str], str] | None = None

    def value(self, text: str, table: InputTable) -> str:
        """Returns the value's SQL, which is NULL unless the text holds one of the type, exactly."""
        if _NUMERIC.fullmatch(self.type):
            text = _as_plain_number(text, table.options.spelling)
        value, tests = self._read(text), []
        if self.is_given and self.type.startswith("DECIMAL"):
            tests.append(f"{value} = coalesce(TRY_CAST({text} AS DECIMAL(38, 18)), {value})")
        elif self.is_given and _EXACT.fullmatch(self.type):  # a cast would round 1.5 to 2
            tests.append(f"{value}::DOUBLE = TRY_CAST({text} AS DOUBLE)")
        elif not self.is_given and not table.is_certain:
            tests += [self._has_form(text, value, self.form)] if self.form else []
            tests += [test] if self.is_usual and (test := self.is_usual(text)) else []
        return f"CASE WHEN ({') AND ('.join(tests)}) THEN {value} END" if tests else value

    def _read(self, text: str) -> str:
        form, value = self.form, f"TRY_CAST({text} AS {self.type})"
        if self.type in times.INSTANTS and not (form and form.type in times.INSTANTS):
            stamp = self._replace(type="TIMESTAMP")._read(text)
            is_utc = form and stamps.IN_UTC.search(form.format or "")
            local = f"timezone('UTC', {stamp})" if is_utc else times.as_instant(stamp)
            closed = rf"TRY_CAST(regexp_replace({text}, ' ([-+])', '\1') AS TIMESTAMPTZ)"
            zoned = f"WHEN regexp_matches({text}, '{stamps.ZONED}') THEN {closed}"
            return local if form else f"CASE {zoned} ELSE coalesce({local}, {value}) END"
        if not form or not form.format:
            return text if self.type == "VARCHAR" else value
        if form.holds:
            return f"try_strptime(trim({text}), {literal(form.format)})::{self.type}"
        return times.read_stamp(text, form)

    def _has_form(self, text: str, value: str, form: Form) -> str:
        """Returns the test for the form. Usual numbers pass without its pattern, which is slow."""
        test = f"regexp_full_match({text}, {literal(f' *(?:{form.pattern}) *')})"
        is_plain = f"{text} >= '1' AND strlen({text}) <= 15"
        if self.type == "BIGINT":
            return f"{value}::VARCHAR = {text} OR {test}"
        if self.type == "DOUBLE":  # as in the sample, some way of printing it must give the digits
            digits = "trim(regexp_replace({}, 'e.*|\\D', '', 'g'), '0')".format
            shown = f"{value}::VARCHAR", f"printf('%.15e', {value})", f"printf('%.16e', {value})"
            same = f"({text} = {shown[0]} OR {digits(text)} IN ({', '.join(map(digits, shown))}))"
            exact = f"WHEN {text} ILIKE '%e%' THEN true ELSE {same} AND abs({value}) < {2**53}"
            test = f"{test} AND (strlen({text}) <= 15 OR CASE {exact} END)"
            return f"CASE WHEN {is_plain} AND contains({text}, '.') THEN true ELSE {test} END"
        if self.type.startswith("DECIMAL"):
            scale = self.type[:-1].split(",")[1]
            return f"{test} AND NOT regexp_matches({text}, '\\.\\d{{{scale}}}\\d*[1-9]')"
        return test


def given_conversion(type_name: str, spelling: Spelling) -> Conversion:
    """Returns the conversion to a type that the query gives, by its format if it has one."""
    written = spelling["timestamp_format"] if re.match("TIMESTAMP", type_name) else None
    written = spelling["date_format"] if type_name == "DATE" else written
    return Conversion(type_name, given_form("TIMESTAMP", written) if written else None, True)


def _as_plain_number(text: str, spelling: Spelling) -> str:
    if spelling["thousands"]:
        is_grouped = f"regexp_full_match({text}, {literal(inference.grouped(spelling))})"
        text = f"if({is_grouped}, replace({text}, {literal(spelling['thousands'])}, ''), {text})"
    if spelling["decimal_separator"] != ".":
        text = f"replace(replace({text}, '.', '?'), {literal(spelling['decimal_separator'])}, '.')"
    return text


def _stamp_formats(profile: Profile, spelling: Spelling) -> list[str]:
    """Returns those that fit all the values. A format that the query gives rules out its rivals."""
    fits = [one for one in profile["fits"] or () if one in stamps.FORMATS]
    has_clock = any(":" in text for text in profile["amounts"])
    given = (has_clock and spelling["timestamp_format"]) or spelling["date_format"]
    return [one for one in fits if not given or one in (given, stamps.ISO) or "%b" in one]


def _inferred(profile: Profile, spelling: Spelling, formats: Sequence[str]) -> Conversion:
    """Chooses the first form that holds every value, or else the only one of the stamp formats."""
    amounts = profile["amounts"]
    for kind, form in inference.forms_for(spelling).items():
        if kind in (profile["fits"] or ()):
            if kind != "decimal":
                return Conversion(form.type, form)
            parts = [text.strip(" +-").partition(".") for text in plain_numbers(amounts, spelling)]
            digits, _, scale = (max(map(len, some)) for some in zip(*parts, strict=True))
            if digits + scale <= 38:
                return Conversion(f"DECIMAL(38,{scale})", form)
    if len(formats) != 1:
        return Conversion("VARCHAR")
    form = times.stamp_form(formats[0], amounts)
    return Conversion(form.type, form)


def _as_logged(conversion: Conversion, numbers: str) -> Conversion:
    """Keeps fractions as text unless all have as many places, or none ends in a needless zero."""
    places, odd = {len(digits) for digits in re.findall(r"\.(\d+)", numbers)}, _PADDED
    if re.search(_BARE_EXPONENT, numbers) or (re.search(_PADDED, numbers) and len(places) > 1):
        return Conversion("VARCHAR")
    if re.search(_PADDED, numbers):
        odd = rf"\.(?:\d{{1,{min(places) - 1}}}\b|\d{{{min(places) + 1}}})"
    odd = literal(f"{odd}|{_BARE_EXPONENT}")
    return conversion._replace(is_usual=lambda text: f"NOT regexp_matches({text}, {odd})")


def reject_misfit(parse: Parse, text: str, column: str, conversion: Conversion) -> None:
    """Adds the check that the name `text` has a value, under that name with a v after it."""
    is_lost = f"{text}v IS NULL AND {text} IS NOT NULL"
    if conversion.is_given:
        message = f"a value of {column} is no {conversion.type}, or would be rounded"
        parse.reject(is_lost, text, message, "give another type, or use --skip-bad")
    else:
        message = f"a value of {column} is unlike the first ones, which gave it {conversion.type}"
        fix = "give the table sample_size = -1, which infers the types from every record"
        parse.reject(is_lost, text, message, fix, column)


class InferredTable(InputTable):
    """A table whose types come from the profiles of its values."""

    _keys: dict[str, str]  # by column, where the records name their own: in JSON and logfmt

    def infer(self, path: FieldPath, profile: Profile) -> Conversion:
        """Chooses the type at a path, and notes what the compiler must know of it."""
        if not (self.usage.has_unnamed or path[0].lower() in self.usage.names):
            return Conversion("VARCHAR")  # it was not sampled, and its values are never seen
        if profile["fits"] is None:
            if len(path) == 1:
                self.open_types[path[0]] = ANY_TYPE
            return Conversion("VARCHAR", is_usual="strlen({}) = 0".format)
        formats = _stamp_formats(profile, self.options.spelling)
        self.is_undecided |= len(formats) > 1
        conversion = _inferred(profile, self.options.spelling, formats)
        if self.kind != "csv" and conversion.form == FORMS["flag"]:  # in a log, F is a level
            return self.as_text(path, profile)
        if self.kind in ("logfmt", "regex") and conversion.type.startswith(("DOUBLE", "DECIMAL")):
            numbers = " ".join(profile["amounts"])
            as_number, conversion = conversion, _as_logged(conversion, numbers)
            if conversion.type == "VARCHAR" and not re.search(_BARE_EXPONENT, numbers):
                self.open_types[path[0]] = [as_number.type]  # for a query that computes with it
        # strptime gets the times as written, unless its format is for those that a cast prints.
        written, form = self.usage.parsed.get(names_in(path)[-1].lower()), conversion.form
        if form and written is not None and form.type.startswith(("DATE", "TIME")):
            form = None if form.format == stamps.ISO or not written.startswith(stamps.ISO) else form
        # ->> would give the time as DuckDB prints it, where DuckDB itself keeps the text.
        if form and form.format and self.usage.as_json & set(map(str.lower, path[:-1])):
            is_dashed = form.type == "DATE" and re.fullmatch("[-%dmyY]+", form.format)
            form = form if form.holds or is_dashed else None
        if form:
            is_instant = form.type == "TIMESTAMP" and self.wants_instants
            return conversion._replace(type="TIMESTAMPTZ") if is_instant else conversion
        return self.as_text(path, profile, formats)

    def as_text(self, path: FieldPath, profile: Profile, formats: Sequence[str] = ()) -> Conversion:
        """Leaves the values at a path as text, and notes which uses of them would be wrong."""
        self.doubts[path] = doubt = doubt_about(path, profile, formats, self.kind)

        def is_usual(text: str) -> str:
            return stays_harmless(profile, text) if self.watches_text else ""

        return Conversion("VARCHAR", is_usual=is_usual if doubt.is_unproven else None)

    def keys_by_column(self, keys: Sequence[str]) -> dict[str, str]:
        """Names columns or fields as DuckDB does, and refuses a name that two keys answer to."""
        columns = dict(zip(column_names(keys), keys, strict=True))
        names = self.usage.names
        for column, key in columns.items():
            if column != key and key.lower() in names and column.lower() not in names:
                first = next(other for other in columns if other.lower() == key.lower())
                raise UsageError(
                    f"{self.label} has the keys {first} and {key}, which are one name in SQL",
                    next=f"the second is called {name(column)}: "
                    f"write coalesce({name(first)}, {name(column)}) for both, or name both",
                )
        return columns

    def reject_new_keys(self, parse: Parse, absences: Mapping[str, str], found: str) -> None:
        """Stops a map at a key that could change the answer.

        That is where the query takes all columns, or has a name that the key would answer to, as
        `level` does to `Level`. `absences` has, for each used column, the SQL that tells that a
        line lacks it, and `found` is that of the line's keys.
        """
        if self.is_certain:
            return
        usage, keys = self.usage, self._keys
        known = f"[{', '.join(map(literal, keys.values()))}]::VARCHAR[]"
        if usage.picks_unnamed or (usage.has_unnamed and keys.keys() <= dict(self.used).keys()):
            test = f"NOT list_has_all({known}, {found})"
        else:
            unknown = sorted(usage.bare - set(map(str.lower, keys)))
            suspects = {word: self._may_have(word) for word in unknown}
            for column, is_absent in absences.items():
                word = keys[column].lower()
                suspects[word] = f"CASE WHEN {is_absent} THEN {self._may_have(word)} END"
            if not suspects:
                return
            names = ", ".join(map(literal, suspects))
            is_new = f"lower(key) IN ({names}) AND NOT list_contains({known}, key)"
            new = f"list_filter({found}, lambda key: {is_new})"
            test = f"CASE WHEN {' OR '.join(suspects.values())} THEN len({new}) > 0 END"
        fix = "give the table sample_size = -1, which finds the keys of every line"
        parse.reject(test, "line", "a line has a key that the first lines lack", fix, "")

    def _may_have(self, key: str) -> str:
        """Returns a quick test for the key's last letters. A writer may have escaped any others."""
        ending = re.sub(r"(?s).*[^a-z0-9_]", "", key) + ('"' if self.kind == "json" else "")
        return f"contains(lower(line), '{ending}')"


class TextTable(InferredTable):
    """A table in which each column of a record has a text, which a subclass says how to find."""

    _conversions: dict[str, Conversion]

    def typed_columns(self, binder: Binder, profiles: Mapping[str, Profile]) -> list[Column]:
        """Returns the columns, with the types that the options give or their values show."""
        given, spelling = self.options.columns or self.options.types, self.options.spelling
        if isinstance(given, list):
            if len(given) > len(profiles) > 0:
                raise UsageError(f"{self.label} has {len(profiles)} columns, but more types")
            given = dict(zip(profiles, given, strict=False))
        types = {column.lower(): canonical_type(binder, type_) for column, type_ in given.items()}
        if profiles and (unknown := types.keys() - {column.lower() for column in profiles}):
            names = ", ".join(profiles)
            raise UsageError(f"{self.label} has no column {min(unknown)}", columns=names)
        self._conversions = {}
        for column, profile in profiles.items():
            if type_name := types.get(column.lower(), self.options.all_varchar and "VARCHAR"):
                self._conversions[column] = given_conversion(type_name, spelling)
            else:
                self._conversions[column] = self.infer((column,), profile)
        return [Column(column, conversion.type) for column, conversion in self._conversions.items()]

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        """Returns the SQL of at least the `used` columns."""
        raise NotImplementedError

    def write_parse(self, parse: Parse, used: Collection[str]) -> None:
        parse.values.update(self.fields(parse, used))
        texts = {column: parse.values[column] for column in used if column in self._conversions}
        labels, values = {column: f"t{index}" for index, column in enumerate(texts)}, {}
        for column, text in texts.items():  # a log's empty text is NULL only in another type
            is_kept = self.kind == "csv" or (column, "VARCHAR") in self.columns
            if nulls := ", ".join(map(literal, self.options.spelling["nulls"][is_kept:])):
                texts[column] = f"CASE WHEN {text} NOT IN ({nulls}) THEN {text} END"
        parse.add(**{labels[column]: text for column, text in texts.items()})
        for column, text in labels.items():
            conversion = self._conversions[column]
            value = parse.values[column] = conversion.value(text, self)
            if value != text:
                values[f"{text}v"], parse.values[column] = value, f"{text}v"
                reject_misfit(parse, text, column, conversion)
        parse.add(**values)


def unescaped(text: str) -> str:
    """Undoes `codec.escaping.escape`."""
    part = r"replace(replace(replace(part, '\n', chr(10)), '\r', chr(13)), '\t', chr(9))"
    parts = rf"list_transform(string_split({text}, '\\'), lambda part: {part})"
    return rf"CASE WHEN contains({text}, '\') THEN array_to_string({parts}, '\') ELSE {text} END"
