"""Tables whose cells are texts, and the SQL that turns each text into its value."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import InputTable, Parse
from sshmr.query.tables.options import canonical_type
from sshmr.worker.sql.inference import Form, Profile, Spelling, forms_for
from sshmr.worker.sql.quoting import literal

_EXACT = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL\(.*\)")
_NUMERIC = re.compile(rf"{_EXACT.pattern}|DOUBLE|FLOAT")


class Conversion(NamedTuple):
    type: str
    form: Form | None = None  # where it was inferred
    is_given: bool = False
    is_unseen: bool = False  # the sample had no value

    def value(self, text: str, spelling: Spelling, is_certain: bool) -> str:
        """NULL where the text does not hold a value of the type, exactly."""
        if self.is_unseen and not is_certain:
            return "NULL"
        if self.type == "VARCHAR":
            return text
        if _NUMERIC.fullmatch(self.type):
            text = _as_plain_number(text, spelling)
        value = f"TRY_CAST({text} AS {self.type})"
        if self.form and self.form.format:
            value = f"try_strptime(trim({text}), {literal(self.form.format)})::{self.type}"
        elif self.is_given and (written := _given_format(self.type, spelling)):
            value = f"try_strptime(trim({text}), {literal(written)})::{self.type}"
        test = None
        if self.form and not is_certain:
            test = self._has_form(text, value, self.form)
        elif self.is_given and self.type.startswith("DECIMAL"):
            test = f"{value} = coalesce(TRY_CAST({text} AS DECIMAL(38, 18)), {value})"
        elif self.is_given and _EXACT.fullmatch(self.type):  # a cast would round 1.5 to 2
            test = f"{value}::DOUBLE = TRY_CAST({text} AS DOUBLE)"
        return f"CASE WHEN {test} THEN {value} END" if test else value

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


def inferred(profile: Profile, spelling: Spelling) -> Conversion:
    if profile["fits"] is None:
        return Conversion("VARCHAR", is_unseen=True)
    known = forms_for(spelling)
    fits = [name for name in known if name in profile["fits"]]
    if profile["digits"] + profile["scale"] > 38 and "decimal" in fits:
        fits.remove("decimal")
    if not fits or (len(fits) > 1 and fits[0].startswith("%d") and fits[1].startswith("%m")):
        return Conversion("VARCHAR")  # 01/02/2026 could be either
    form = known[fits[0]]
    if form.type == "VARCHAR":
        return Conversion("VARCHAR")
    return Conversion(
        f"DECIMAL(38,{profile['scale']})" if fits[0] == "decimal" else form.type, form
    )


def _has_doubtful_dates(profile: Profile) -> bool:
    return any(name.startswith("%") for name in profile["fits"] or ())


def _only_looks_like_text(profile: Profile) -> bool:
    return _has_doubtful_dates(profile) or profile["fits"] == ["adorned"]


def why_text(profile: Profile) -> str:
    if profile["fits"] is None:
        return "it has no values: give its type with types = {name: 'TYPE'}"
    if _has_doubtful_dates(profile):
        return "its dates could have the day or the month first: give dateformat = '%d/%m/%Y', say"
    if not profile["oddity"]:
        return "its files write it in different ways"
    note = f"it has the value {profile['oddity']!r}"
    if re.fullmatch(r" *[-+]?[\d.,' ]*[,' ]\d[\d.,]* *", profile["oddity"]):
        return f"{note}: give decimal_separator or thousands"
    return f"{note}: give nullstr or dateformat for such values, or use try_cast"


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


class TextTable(InputTable):
    """A subclass says which text each column has."""

    _conversions: dict[str, Conversion]

    def typed_columns(self, binder: Binder, profiles: Mapping[str, Profile]) -> list[Column]:
        given = self.options.columns or self.options.types
        if isinstance(given, list):
            if len(given) > len(profiles) > 0:
                raise UsageError(f"{self.label} has {len(profiles)} columns, but more types")
            given = dict(zip(profiles, given, strict=False))
        types = {column.lower(): written for column, written in given.items()}
        if unknown := types.keys() - {column.lower() for column in profiles}:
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
                conversion = inferred(profile, self.options.spelling)
                if conversion.type == "VARCHAR":
                    self.notes[column] = why_text(profile)
                    if _only_looks_like_text(profile):
                        self.unordered[(column,)] = self.notes[column]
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
            value = parse.values[column] = conversion.value(text, spelling, self.is_certain)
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
