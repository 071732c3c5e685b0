"""Tables whose cells are texts, and the SQL that turns each text into its value."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import ANY_TYPE, InputTable, Parse
from sshmr.query.tables.options import canonical_type
from sshmr.query.tables.schema import times
from sshmr.query.tables.schema.text import misleads, stays_harmless, why_text
from sshmr.query.tables.zones import in_host_zone
from sshmr.worker.logs import stamps
from sshmr.worker.sql.inference import BARE_EXPONENT, PADDED, Form, Profile, Spelling, forms_for
from sshmr.worker.sql.lookalikes import MOST_WORDS, Examples
from sshmr.worker.sql.quoting import literal

_EXACT = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL\(.*\)")
_NUMERIC = re.compile(rf"{_EXACT.pattern}|DOUBLE|FLOAT")


class Conversion(NamedTuple):
    type: str
    form: Form | None = None  # where it was inferred
    is_given: bool = False
    is_unseen: bool = False  # the sample had no value
    unlike: str = ""  # a pattern of numbers that the type holds, but that would make it text
    examples: Examples | None = None  # of text that later values could make unordered

    def value(self, text: str, table: InputTable) -> str:
        """NULL where the text does not hold a value of the type, exactly."""
        spelling, is_certain = table.options.spelling, table.is_certain
        if self.is_unseen and not is_certain:
            return f"CASE WHEN strlen({text}) % 2 = 2 THEN {text} END"  # a NULL that is not folded
        if self.examples and table.orders_unproven and not is_certain:
            return f"CASE WHEN {stays_harmless(self.examples, text)} THEN {text} END"
        if self.type == "VARCHAR":
            return text
        if _NUMERIC.fullmatch(self.type):
            text = _as_plain_number(text, spelling)
        value = self._read(text, spelling)
        test = None
        if self.form and not is_certain:
            test = self._has_form(text, value, self.form)
            if self.unlike:
                test = f"({test}) AND NOT regexp_matches({text}, {literal(self.unlike)})"
        elif self.is_given and self.type.startswith("DECIMAL"):
            test = f"{value} = coalesce(TRY_CAST({text} AS DECIMAL(38, 18)), {value})"
        elif self.is_given and _EXACT.fullmatch(self.type):  # a cast would round 1.5 to 2
            test = f"{value}::DOUBLE = TRY_CAST({text} AS DOUBLE)"
        return f"CASE WHEN {test} THEN {value} END" if test else value

    def _read(self, text: str, spelling: Spelling) -> str:
        form = self.form
        if form and "TZ" in self.type and "TZ" not in form.type:
            return times.as_instant(self._replace(type=form.type)._read(text, spelling), self.type)
        if form and form.format and not form.holds:
            return times.read_stamp(text, form)
        if written := form.format if form else _given_format(self.type, spelling):
            return f"try_strptime(trim({text}), {literal(written)})::{self.type}"
        value = f"TRY_CAST({text} AS {self.type})"
        if self.type == "TIMESTAMP WITH TIME ZONE":  # as a given type is called
            is_local = f"regexp_full_match({text}, {literal(stamps.strict_iso())})"
            local = in_host_zone(f"TRY_CAST({text} AS TIMESTAMP)")
            closed = rf"TRY_CAST(regexp_replace({text}, ' ([-+])', '\1') AS TIMESTAMPTZ)"
            return f"CASE WHEN {is_local} THEN {local} ELSE coalesce({value}, {closed}) END"
        return value

    def _has_form(self, text: str, value: str, form: Form) -> str:
        """A pattern costs more than the parsing, so the usual numbers are passed without one."""
        test = f"regexp_full_match({text}, {literal(f' *(?:{form.pattern}) *')})"
        is_plain = f"{text} >= '1' AND strlen({text}) <= 15"
        if self.type == "BIGINT":
            return f"{value}::VARCHAR = {text} OR {test}"
        if self.type == "DOUBLE":
            test = f"{test} AND (strlen({text}) <= 15 OR {_is_exact_double(text, value)})"
            return f"CASE WHEN {is_plain} AND contains({text}, '.') THEN true ELSE {test} END"
        if self.type.startswith("DECIMAL"):
            scale = self.type[:-1].split(",")[1]
            return f"{test} AND NOT regexp_matches({text}, '\\.\\d{{{scale}}}\\d*[1-9]')"
        return test


def _given_format(type_name: str, spelling: Spelling) -> str | None:
    if type_name.startswith("TIMESTAMP"):
        return spelling["timestamp_format"]
    return spelling["date_format"] if type_name == "DATE" else None


def _as_plain_number(text: str, spelling: Spelling) -> str:
    if spelling["thousands"]:
        text = f"replace({text}, {literal(spelling['thousands'])}, '')"
    if spelling["decimal_separator"] != ".":
        text = f"replace(replace({text}, '.', '?'), {literal(spelling['decimal_separator'])}, '.')"
    return text


def _is_exact_double(text: str, value: str) -> str:
    """The same test as the sample's: some way of printing the double gives the text's digits."""

    def digits(number: str) -> str:
        return f"trim(regexp_replace({number}, 'e.*|\\D', '', 'g'), '0')"

    printed = (f"{value}::VARCHAR", f"printf('%.15e', {value})", f"printf('%.16e', {value})")
    same = f"({text} = {printed[0]} OR {digits(text)} IN ({', '.join(map(digits, printed))}))"
    return f"CASE WHEN {text} ILIKE '%e%' THEN true ELSE {same} AND abs({value}) < {2**53} END"


def _stamp_formats(profile: Profile, spelling: Spelling) -> list[str]:
    """Returns those that fit all the values. A format that the query gives rules out its rivals."""
    fits = [name for name in profile["fits"] or () if name in stamps.FORMATS]
    given = spelling["timestamp_format"] if "clock" in profile["traits"] else None
    given = given or spelling["date_format"]
    return [name for name in fits if not given or name in (given, stamps.ISO) or "%b" in name]


def _inferred(profile: Profile, spelling: Spelling) -> Conversion:
    if profile["fits"] is None:
        return Conversion("VARCHAR", is_unseen=True)
    known = forms_for(spelling)
    fits = [name for name in known if name in profile["fits"]]
    if profile["digits"] + profile["scale"] > 38 and "decimal" in fits:
        fits.remove("decimal")
    form = known[fits[0]] if fits else None
    if not form and len(formats := _stamp_formats(profile, spelling)) == 1:
        form = times.stamp_form(formats[0], profile["traits"])
    if not form:
        return Conversion("VARCHAR")
    return Conversion(
        f"DECIMAL(38,{profile['scale']})" if form.type == "DECIMAL" else form.type, form
    )


def _as_logged(conversion: Conversion, traits: Collection[str]) -> Conversion:
    """Keeps fractions as text unless all have as many places, or none ends in a needless zero."""
    places = [int(trait.split()[1]) for trait in traits if trait.startswith("places")]
    if BARE_EXPONENT in traits or (PADDED in traits and len(places) > 1):
        return Conversion("VARCHAR")
    odd = rf"\.(?:\d{{1,{places[0] - 1}}}\b|\d{{{places[0] + 1}}})" if PADDED in traits else PADDED
    return conversion._replace(unlike=f"{odd}|{BARE_EXPONENT}")


def reject_misfit(
    parse: Parse, condition: str, shown: str, column: str, conversion: Conversion
) -> None:
    if conversion.is_given:
        message = f"a value of {column} is no {conversion.type}, or would be rounded"
        parse.reject(condition, shown, message, "give another type, or use --skip-bad")
    else:
        seen = "were all NULL" if conversion.is_unseen else f"were all {conversion.type}"
        message = f"a value of {column} is unlike the first ones, which {seen}"
        fix = "give the table sample_size = -1, which infers the types from every record"
        parse.reject(condition, shown, message, fix, column)


class InferredTable(InputTable):
    """A table whose types come from the profiles of its values."""

    def infer(self, path: tuple[str, ...], profile: Profile) -> Conversion:
        """Chooses the type at a path, and notes what the compiler must know of it."""
        if not (self.usage.has_unnamed or path[0].lower() in self.usage.names):
            return Conversion("VARCHAR")  # it was not sampled, and its values are never seen
        conversion = _inferred(profile, self.options.spelling)
        if self.kind in ("logfmt", "regex") and conversion.type.startswith(("DOUBLE", "DECIMAL")):
            as_number, conversion = conversion, _as_logged(conversion, profile["traits"])
            if conversion.type == "VARCHAR" and BARE_EXPONENT not in profile["traits"]:
                self.open_types[path[0]] = [as_number.type]  # for a query that computes with it
        if conversion.type in ("TIMESTAMP", "TIMESTAMP_NS") and self.usage.wants_instants:
            return conversion._replace(type=conversion.type.replace("STAMP", "STAMPTZ"))
        if conversion.is_unseen and len(path) == 1:
            self.open_types[path[0]] = ANY_TYPE
        if conversion.type != "VARCHAR" or conversion.is_unseen:
            return conversion
        examples, formats = profile["examples"], _stamp_formats(profile, self.options.spelling)
        why = why_text(examples, self.kind == "json")
        if len(formats) > 1:
            self.is_undecided = True
            why = f"its dates could be {' or '.join(formats)}: give one as dateformat"
            if self.is_certain and self.usage.has_iso_date and path[-1].lower() in self.usage.names:
                raise UsageError(f"{path[-1]} cannot be compared with a date, because {why}")
        self.notes[".".join(filter(None, path))] = why
        if misleads(examples):
            self.unordered[path] = why
        elif len(examples["words"]) <= MOST_WORDS:
            self.unproven.append(path)
            return conversion._replace(examples=examples)
        return conversion


class TextTable(InferredTable):
    """A subclass says which text each column has."""

    _conversions: dict[str, Conversion]

    def typed_columns(self, binder: Binder, profiles: Mapping[str, Profile]) -> list[Column]:
        given = self.options.columns or self.options.types
        if isinstance(given, list):
            if len(given) > len(profiles) > 0:
                raise UsageError(f"{self.label} has {len(profiles)} columns, but more types")
            given = dict(zip(profiles, given, strict=False))
        types = {column.lower(): written for column, written in given.items()}
        if profiles and (unknown := types.keys() - {column.lower() for column in profiles}):
            raise UsageError(
                f"{self.label} has no column {min(unknown)}", columns=", ".join(profiles)
            )
        self._conversions = {}
        for column, profile in profiles.items():
            if column.lower() in types:
                conversion = Conversion(
                    canonical_type(binder, types[column.lower()]), is_given=True
                )
            elif self.options.all_varchar:
                conversion = Conversion("VARCHAR", is_given=True)
            else:
                conversion = self.infer((column,), profile)
            self._conversions[column] = conversion
        return [Column(column, conversion.type) for column, conversion in self._conversions.items()]

    def convert(self, parse: Parse, texts: Mapping[str, str]) -> None:
        """Adds each column's value, given the SQL of its text, which is NULL if it is empty."""
        spelling = self.options.spelling
        labels = {column: f"t{index}" for index, column in enumerate(texts)}
        parse.add(
            **{
                labels[column]: _unless(text, spelling["nulls"][1:])
                for column, text in texts.items()
            }
        )
        values = {}
        for column, text in labels.items():
            conversion = self._conversions[column]
            value = parse.values[column] = conversion.value(text, self)
            if value != text:
                values[f"{text}v"], parse.values[column] = value, f"{text}v"
                reject_misfit(
                    parse, f"{text}v IS NULL AND {text} IS NOT NULL", text, column, conversion
                )
        parse.add(**values)

    def is_text(self, column: str) -> bool:
        return (
            self._conversions[column].type in ("VARCHAR", "JSON")
            or self._conversions[column].is_given
        )


def _unless(text: str, nulls: Collection[str]) -> str:
    listed = ", ".join(map(literal, nulls))
    return f"CASE WHEN {text} NOT IN ({listed}) THEN {text} END" if nulls else text


def unescaped(text: str, tabs: bool = True) -> str:
    """Undoes `codec.escaping.escape`."""
    part = r"replace(replace(part, '\n', chr(10)), '\r', chr(13))"
    if tabs:
        part = rf"replace({part}, '\t', chr(9))"
    parts = rf"list_transform(string_split({text}, '\\'), lambda part: {part})"
    return rf"CASE WHEN contains({text}, '\') THEN array_to_string({parts}, '\') ELSE {text} END"
