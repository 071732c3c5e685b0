"""Finds the tables in a query, and gives each a name in place of its function call."""

import os
import re

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Binder, Rejected
from sshmr.query.syntax import KEYWORDS, Tree
from sshmr.query.tables import csv, json, parquet
from sshmr.query.tables.base import InputTable, Sources
from sshmr.query.tables.logs import access, lines, logfmt, syslog
from sshmr.query.tables.logs.log_format import FormattedLogTable
from sshmr.query.tables.options import Options, parse_options

_FILES = "filename hive_partitioning union_by_name compression"
_TEXT = f"{_FILES} encoding ignore_errors"
_TYPES = "types all_varchar sample_size dateformat timestampformat nullstr"
_CSV = f"""{_TEXT} {_TYPES} columns names header skip delim quote escape comment
    null_padding normalize_names decimal_separator thousands auto_detect new_line strict_mode
    parallel buffer_size max_line_size files_to_sniff"""
_JSON = f"""{_TEXT} columns sample_size dateformat timestampformat auto_detect format
    maximum_object_size maximum_sample_files"""
_KINDS: dict[str, tuple[type[InputTable], str]] = {  # each with the options that it takes
    "read_csv": (csv.CsvTable, _CSV),
    "read_json": (json.JsonTable, _JSON),
    "read_parquet": (parquet.ParquetTable, _FILES),
    "read_lines": (lines.LinesTable, f"{_TEXT} record_start"),
    "read_access_log": (access.AccessLogTable, f"{_TEXT} log_format"),
    "read_log": (lines.LogTable, f"{_TEXT} record_start"),
    "read_container_log": (lines.ContainerLogTable, _TEXT),
    "read_syslog": (syslog.SyslogTable, _TEXT),
    "read_logfmt": (logfmt.LogfmtTable, f"{_TEXT} {_TYPES}"),
    "read_regex": (lines.RegexTable, f"{_TEXT} {_TYPES} record_start"),
}
_SYNONYMS = {"read_ndjson": "read_json", "parquet_scan": "read_parquet"}
_BY_EXTENSION = {
    **dict.fromkeys(("csv", "tsv"), "read_csv"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), "read_json"),
    "parquet": "read_parquet",
}
_EXTENSION = re.compile(rf"\.({'|'.join(_BY_EXTENSION)})(\.(gz|bz2|xz|zst))?\*?$", re.IGNORECASE)
_PLACES = {"shared": "shared_input", "upload": "upload", "source": "source"}
FUNCTIONS = tuple(_KINDS)


class References:
    """`query` names the `tables` as views. Two calls with the same arguments are one table."""

    def __init__(self, binder: Binder, query: Tree, skip_bad: bool) -> None:
        self._binder, self._skip_bad = binder, skip_bad
        self._by_call: dict[str, InputTable] = {}
        self.query = syntax.rewrite_in_scope(query, self._replace)
        self.tables = list(self._by_call.values())

    def _replace(self, node: Tree, ctes: syntax.Names) -> Tree | None:
        """Returns the view for a node that names files."""
        if syntax.is_table(node, "TABLE_FUNCTION"):
            written = node["function"].get("function_name", "").lower()
            function = _SYNONYMS.get(stem := written.removesuffix("_auto"), stem)
            if function not in _KINDS and written not in _PLACES:
                return None
            if node["with_ordinality"] == "WITH_ORDINALITY":
                raise UsageError("files have no WITH ORDINALITY", next="use row_number() OVER ()")
            if written in _PLACES:  # as in FROM upload('prices.csv')
                return self._by_extension(node, self._sources(node["function"]))
            return syntax.table(self._called(function, node["function"]).name, node, written)
        if syntax.is_table(node, "BASE_TABLE"):
            path = ".".join(node["qualified_name"]["path"])
            is_path = path.lower() not in ctes and re.search(r"[/*]", path)
            if is_path or _EXTENSION.search(path):
                return self._by_extension(node, Sources(input=(path,)))
        return None

    def _by_extension(self, node: Tree, sources: Sources) -> Tree:
        pattern, *_ = patterns = [pattern for patterns in sources for pattern in patterns]
        found = map(_EXTENSION.search, patterns)
        function, *others = {one and _BY_EXTENSION[one[1].lower()] for one in found}
        if others or not function:
            message = f"cannot tell the format of {', '.join(patterns)} from the extension"
            raise UsageError(message, next=f"name it with one of {', '.join(FUNCTIONS)}")
        table = self._table(function, sources, Options())
        stem = os.path.basename(pattern).lstrip(".").split(".")[0]
        return syntax.table(table.name, node, pattern if re.search(r"[*?[]", pattern) else stem)

    def _called(self, function: str, call: Tree) -> InputTable:
        options = filter(None, map(_option, call["arguments"]))
        named = [(name, self._value(value)) for name, value in options]
        positional = [one["expression"] for one in call["arguments"] if not _option(one)]
        patterns = [text for argument in positional[1:] for text in self._texts(argument)]
        if not positional or len(patterns) != (function == "read_regex"):
            usage = "'GLOB', 'PATTERN'" if function == "read_regex" else "'GLOB'"
            raise UsageError(f"{function} is called as {function}({usage}, option = value, ...)")
        sources, known = self._sources(positional[0]), _KINDS[function][1].split()
        return self._table(function, sources, parse_options(function, known, named), *patterns)

    def _table(
        self, function: str, sources: Sources, options: Options, *patterns: str
    ) -> InputTable:
        for path in (*sources.input, *sources.shared_input, *sources.upload):
            if re.match(r"\w+://", path):
                raise UsageError(f"{path} is no file", next="hosts fetch nothing from the network")
        key = repr((function, sources, options, patterns))
        if key not in self._by_call:
            name = f"_table{len(self._by_call) + 1}"
            kind = _KINDS[function][0] if options.log_format is None else FormattedLogTable
            self._by_call[key] = table = kind(name, function, sources, options, self._skip_bad)
            if isinstance(table, FormattedLogTable):
                table.set_format(options.log_format or "")
            if isinstance(table, lines.RegexTable):
                table.set_pattern(self._binder, *patterns)
        return self._by_call[key]

    def _sources(self, argument: Tree) -> Sources:
        found: dict[str, tuple[str, ...]] = dict.fromkeys(Sources._fields, ())
        is_list = syntax.function_name(argument) == "list_value"
        for item in syntax.arguments(argument) if is_list else [argument]:
            place = _PLACES.get(syntax.function_name(item) or "")
            if place and any(map(_option, item["arguments"])):
                fix = "give them to the table, as in read_csv(upload('a.csv'), delim = ';')"
                raise UsageError(f"{syntax.function_name(item)} takes no options", next=fix)
            for value in syntax.arguments(item) if place else [item]:
                found[place or "input"] += self._texts(value)
        patterns = [pattern for patterns in found.values() for pattern in patterns]
        if not patterns or not all(patterns):
            raise UsageError("a table's pattern is empty", next="look for an unset variable")
        return Sources(**found)

    def _texts(self, expression: Tree) -> tuple[str, ...]:
        values = value if isinstance(value := self._value(expression), list) else [value]
        if not all(isinstance(text, str) for text in values):
            raise UsageError(f"a table needs text in quotes where it has {value}")
        return tuple(map(str, values))

    def _value(self, expression: Tree) -> object:
        def as_text(node: Tree) -> Tree | None:
            """Takes a bare name for text, as DuckDB does in columns = {id: INTEGER}."""
            if syntax.is_a(node, "COLUMN_REF") and node["column_names"][0].lower() not in KEYWORDS:
                text = {"kind": "STRING", "text": ".".join(node["column_names"])}
                return {**node, "class": "CONSTANT", "type": "VALUE_CONSTANT", "literal": text}
            return None

        expression = syntax.rewrite(expression, as_text)
        if syntax.is_a(expression, "CONSTANT") and expression["literal"]["kind"] == "STRING":
            return expression["literal"]["text"]
        try:
            return self._binder.value(self._binder.render_expression(expression))
        except Rejected as error:
            raise UsageError(f"a table's arguments must be constants: {error.summary}") from None


def _option(argument: Tree) -> tuple[str, Tree] | None:
    """Returns the name and value of an argument written as `name = value` or `name := value`."""
    name, value = argument["name"], argument["expression"]
    if not name and value["type"] == "COMPARE_EQUAL" and syntax.bare_column(value["left"]):
        return value["left"]["column_names"][0], value["right"]
    return (name, value) if name else None
