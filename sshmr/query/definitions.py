"""Views and macros. They are written out where a query uses them, so the planner sees all of it.

CREATE MACRO slow(t) AS t > 2; FROM log WHERE slow(seconds)   ->   FROM log WHERE seconds > 2
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Binder, Rejected
from sshmr.query.syntax import Names, Tree
from sshmr.worker.logs.stamps import TIME_IN_TEXT
from sshmr.worker.sql.quoting import literal

Key = tuple[str, str]  # "view" or "macro", and the name
DEEPEST = 30  # definitions within definitions
MOST_USES = 1000
_COMMENT = r"--[^\n]*(?![^\n])|/\*(?:[^*]|\*(?!/))*\*/"
_TOKEN = re.compile(
    rf"""{_COMMENT}|\b[eE]'(?:\\.|[^'\\])*'|'[^']*'|"[^"]*"|(\$\w*\$).*?\1|(/\*|['"]|\$\w*\$)|(;)""",
    re.S,
)
_GAP = rf"(?:\s|{_COMMENT})"
_NAME = r'(?P<name>"(?:[^"]|"")+"|\w+)'
_KIND = r"(?P<kind>VIEW|MACRO|FUNCTION)\s+"
_CREATE = re.compile(
    rf"{_GAP}*CREATE\s+(?P<replace>OR\s+REPLACE\s+)?(?:TEMP(?:ORARY)?\s+)?{_KIND}"
    rf"(?P<unless>IF\s+NOT\s+EXISTS\s+)?{_NAME}\s*(?P<list>\(.*?\))?{_GAP}*AS\b"
    r"(?P<table>\s+TABLE\b)?(?P<body>.*)",
    re.I | re.S,
)
_DROP = re.compile(rf"{_GAP}*DROP\s+{_KIND}(?P<unless>IF\s+EXISTS\s+)?{_NAME}{_GAP}*", re.I | re.S)
_HEX = "[0-9a-fA-F]"
_MASKS = {
    TIME_IN_TEXT: "<time>",
    rf"\b{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}\b": "<id>",
    r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+": "<address>",
    rf"\b\d+(?:\.\d+){{3}}(?::\d+)?\b|(?:{_HEX}{{1,4}}:){{5,7}}{_HEX}+"
    rf"|(?:\b(?:{_HEX}{{1,4}}:)+|\B:):(?:{_HEX}{{1,4}}:)*{_HEX}{{1,4}}\b": "<address>",
    # Numbers and ids get one mask, since an id may happen to have only digits or only letters.
    r"\b(?:0x)?[0-9a-f]{6,}\b|\b[a-f]*\d[0-9a-f]*\b|\b[A-Za-z]*\d+[A-Za-z]+\d[A-Za-z\d]*\b": "0",
    r"(?:\B-)?\d+(?:[.,]\d+)*": "<n>",
}


class Definition(NamedTuple):
    heading: str  # the list after its name
    body: str  # a query, or an expression
    is_table: bool


def statements(text: str) -> tuple[list[str], str]:
    """Returns the statements that a semicolon ends, and whatever follows them."""
    found, start = [], 0
    for token in _TOKEN.finditer(text):
        if token[2]:  # a quote that is not closed yet
            break
        if token[3]:
            found.append(text[start : token.start()])
            start = token.end()
    found.append(text[start:])
    *ended, rest = ("" if re.sub(_COMMENT, "", s, flags=re.S).strip() == "" else s for s in found)
    return list(filter(None, ended)), rest


def _all_statements(text: str) -> list[str]:
    ended, rest = statements(text)
    return [*ended, rest] if rest else ended


def count_queries(text: str) -> int:
    return sum(not (_CREATE.match(one) or _DROP.match(one)) for one in _all_statements(text))


class Definitions(dict[Key, Definition]):
    def __init__(self) -> None:
        body = "text::VARCHAR"
        for pattern, mask in _MASKS.items():
            body = f"regexp_replace({body}, {literal(pattern)}, '{mask}', 'g')"
        self["macro", "message_pattern"] = Definition("(text)", body, False)

    def queries_of(self, text: str, only_one: bool) -> Iterator[str]:
        """Carries out each CREATE and DROP in its turn, and yields the other statements."""
        if only_one and count_queries(text) > 1:
            advice = "`sshmr sql -f FILE` prints several"
            raise UsageError("the query must be one SELECT", next=advice)
        found = _all_statements(text)
        for statement in found or [text]:
            if re.fullmatch(r"\s*SHOW\s+(ALL\s+)?TABLES\s*", statement, re.I):
                views = ", ".join(literal(name) for kind, name in sorted(self) if kind == "view")
                yield f"SELECT unnest([{views}]::VARCHAR[]) AS name"
            elif not self._obey(statement):
                yield statement.strip() if len(found) > 1 else text

    def _obey(self, statement: str) -> bool:
        if not (found := _CREATE.fullmatch(statement) or _DROP.fullmatch(statement)):
            return False
        kind = "view" if found["kind"].lower() == "view" else "macro"
        key = kind, found["name"].strip('"').replace('""', '"').lower()
        if found.re is _DROP:
            if not (self.pop(key, None) or found["unless"]):
                raise UsageError(f"there is no {kind} {found['name']}")
        elif key not in self or found["replace"]:
            is_table = kind == "view" or bool(found["table"])
            new = Definition(found["list"] or "", found["body"], is_table)
            with Binder() as binder:
                _Expansion(binder, self).parse(kind, new)
            self[key] = new
        elif not found["unless"]:
            raise UsageError(f"the {kind} {found['name']} exists", next="write CREATE OR REPLACE")
        return True

    def expand(self, binder: Binder, query: Tree) -> Tree:
        return _Expansion(binder, self).within(query, frozenset(), 0)


class _Expansion:
    def __init__(self, binder: Binder, definitions: Definitions) -> None:
        self._binder, self._definitions, self._uses = binder, definitions, 0

    def parse(self, kind: str, definition: Definition) -> tuple[Tree, dict[str, Tree | None]]:
        """Returns the body as a table or an expression, and each parameter with its default."""
        heading, body, is_table = definition
        sql = f"SELECT f{'()' if kind == 'view' else heading}"
        sql += f" FROM ({body}\n) t{heading * (kind == 'view')}" if is_table else f", ({body}\n)"
        try:
            (select,) = self._binder.parse(sql)
        except (Rejected, ValueError) as error:
            raise UsageError(f"the {kind} is wrong: {getattr(error, 'summary', '')}") from None
        parameters: dict[str, Tree | None] = {}
        for one in select["select_list"][0].get("arguments", ()):
            name = one["name"] or syntax.bare_column(one["expression"]) or ""
            parameters[name.lower()] = one["expression"] if one["name"] else None
        return select["from_table"] if is_table else select["select_list"][1], parameters

    def within(self, tree: Tree, outer: Names, depth: int) -> Tree:
        """Returns the tree with its definitions written out. The `outer` CTEs hide views."""

        def changes(node: Tree) -> bool:  # a subquery's tables get other names in any case
            macro = "macro", syntax.function_name(node)
            return syntax.is_query(node) or macro in self._definitions

        def replace(node: Tree, ctes: Names) -> Tree | None:
            call = node["function"] if syntax.is_table(node, "TABLE_FUNCTION") else node
            if syntax.is_table(node, "BASE_TABLE") and node["table_name"].lower() not in ctes:
                key = "view", node["table_name"].lower()
            else:
                key = "macro", syntax.function_name(call) or ""
            definition = self._definitions.get(key)
            if definition is None or definition.is_table == ("class" in node):
                return None
            given = [syntax.rewrite_in_scope(a, replace, ctes) for a in call.get("arguments", [])]
            body = self._body(key, given, depth, ctes)
            if not definition.is_table:
                return {**body, "alias": node["alias"]}
            own, columns = body["column_name_alias"], node["column_name_alias"]
            return body | {
                "alias": node["alias"] or key[1],
                "column_name_alias": columns + own[len(columns) :],
                "sample": node["sample"],
            }

        named = syntax.with_aliases(tree, self._binder.render_expression, changes)
        return syntax.rewrite_in_scope(named, replace, outer)

    def _body(self, key: Key, given: list[Tree], depth: int, ctes: Names) -> Tree:
        """Returns the definition's body, written out and with the `given` arguments put in."""
        one = self._definitions[key]
        self._uses += 1
        if depth > DEEPEST or self._uses > MOST_USES:
            raise UsageError(f"the {key[0]} {key[1]} uses itself, or is used too often")
        body, defaults = self.parse(key[0], one)
        pairs = zip(given, defaults, strict=False)
        passed = {arg["name"].lower() or name: arg["expression"] for arg, name in pairs}
        values = defaults | passed
        if len(values) > len(defaults) or len(passed) < len(given) or None in values.values():
            raise UsageError(f"the macro is called as {key[1]}{one.heading}")

        def filled(node: Tree) -> Tree | None:
            first, *fields = node["column_names"] if syntax.is_a(node, "COLUMN_REF") else [""]
            if (value := values.get(first.lower())) is None:
                return None
            if fields:
                raise UsageError(f"in the macro {key[1]}, write ({first}).{'.'.join(fields)}")
            return {**value, "alias": node["alias"]}

        seen = ctes if key[0] == "macro" else frozenset()
        return dict(syntax.rewrite(self.within(body, seen, depth + 1), filled))
