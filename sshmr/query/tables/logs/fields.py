"""What the readers of logs share."""

from collections.abc import Mapping, Sequence

from sshmr.query.binder import Binder, Column
from sshmr.query.tables.base import Parse, by_name
from sshmr.query.tables.typed import TextTable
from sshmr.worker.sql.inference import merged
from sshmr.worker.sql.quoting import literal
from sshmr.worker.sql.sample import Sample

OTHER_FORMAT = "read another format with read_regex or read_lines"

_HEX = "[[:xdigit:]]"
_FURTHER_BYTE = rf"\\x[89abAB]{_HEX}"
_ESCAPE = "|".join(
    [
        rf"\\x(?:[cdCD]{_HEX}|[eE]{_HEX}{_FURTHER_BYTE}|[fF]{_HEX}(?:{_FURTHER_BYTE}){{2}})"
        + _FURTHER_BYTE,  # one character of UTF-8
        rf"\\x{_HEX}{{2}}",
        rf"\\u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|\\u{_HEX}{{4}}|\\U00(?:0{_HEX}|10){_HEX}{{4}}",
        r"""\\[abfnrtv"'/\\]""",
    ]
)


class FieldsTable(TextTable):
    """A table whose format or pattern names its columns.

    Where the format also gives their types, it is sampled only for a query that orders or converts
    its text, which may stand for numbers.
    """

    has_fixed_types = True
    names: Sequence[str]
    types: Mapping[str, str] = {}  # of those that are not text

    def cells_query(self) -> str:
        parse, texts = Parse(), [c for c in self.names if c not in self.types]
        fields = self.fields(parse, texts)
        lists = ", ".join(f"list(DISTINCT coalesce({fields[column]}, ''))" for column in texts)
        return f"SELECT unnest({texts}) AS name, unnest([{lists}]) AS texts {parse.sql}"

    def own_columns(self, binder: Binder, samples: Sequence[Sample]) -> list[Column]:
        found = by_name(entry for sample in samples for entry in sample["columns"].items())
        profiles = {c: merged(found.get(c, ())) for c in self.names if c not in self.types}
        if not self.has_fixed_types:
            return self.typed_columns(binder, profiles)
        self._conversions = {c: self.as_text((c,), profile) for c, profile in profiles.items()}
        return [Column(column, self.types.get(column, "VARCHAR")) for column in self.names]


def extract_groups(text: str, pattern: str, names: Sequence[str]) -> str:
    """Returns a struct of texts, which are all empty if the pattern does not match."""
    return f"regexp_extract({text}, {literal(pattern)}, [{', '.join(map(literal, names))}])"


def decode_escapes(text: str) -> str:
    r"""Returns the column `text` without the escapes of nginx, Apache, Go, Python or JSON.

    A byte that is not UTF-8 stays \xff. A text with an unknown escape, as in C:\data\new, was not
    written by any of them, so it loses only the backslashes before quotes and backslashes.
    """
    controls = " || ".join(f"chr({ord(control)})" for control in "\a\b\f\n\r\t\v")
    decoded = rf"""CASE WHEN NOT starts_with(part, '\') THEN part
        WHEN part[2] = 'x' THEN coalesce(nullif(decode(part::BLOB, 'ignore'), ''), lower(part))
        WHEN part[2] = 'u' THEN coalesce(TRY(('"' || part || '"') ->> '$'), part)
        WHEN part[2] = 'U' THEN coalesce(TRY(chr(('0x' || part[3:])::INTEGER)), part)
        ELSE translate(part[2], 'abfnrtv', {controls}) END"""
    part = rf"[^\\]+|{_ESCAPE}"
    parts = f"list_transform(regexp_extract_all({text}, {literal(part)}), lambda part: {decoded})"
    as_json = f"""('"' || {text} || '"')"""  # the usual kind, and by far the quickest to decode
    return rf"""CASE WHEN NOT contains({text}, '\') THEN {text}
        WHEN json_valid({as_json}) THEN {as_json} ->> '$'
        WHEN regexp_full_match({text}, {literal(f"(?:{part})*")}) THEN array_to_string({parts}, '')
        ELSE regexp_replace({text}, '\\(["''\\])', '\1', 'g') END"""
