"""Resolves the names in a SELECT, so that its clauses can be moved to different steps.

Every column of the FROM clause gets a name that no other has, and expressions are rewritten to
use those. Wherever DuckDB's own choice is not certain, the SELECT is left whole and gathered.

    SELECT a.k, b.k + 1 FROM a, b   ->   SELECT "k", "b.k" + 1 FROM …
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sshmr.query import syntax
from sshmr.query.planner.relations import Undistributable
from sshmr.query.syntax import KEYWORDS, Tree, is_aggregate


class Binding(NamedTuple):
    table: str  # the alias, in lower case
    name: str
    unique: str  # what the steps call it


class Scope(NamedTuple):
    visible: list[Binding]  # what * and a name without a table can mean
    qualified: list[Binding]  # also has each side's own copy of a USING column

    @property
    def uniques(self) -> set[str]:
        return {binding.unique.lower() for binding in (*self.visible, *self.qualified)}

    def find(self, name: str, table: str | None = None) -> Binding | None:
        among = self.visible if table is None else [b for b in self.qualified if b.table == table]
        found = [binding for binding in among if binding.name.lower() == name.lower()]
        if len(found) > 1:
            raise Undistributable(f"several columns {found[0].name}")
        return found[0] if found else None


# Chooses for a name that is both a column and an alias: True for the alias.
Preference = Callable[[Binding], bool]
# From a subquery, its kind, and the columns around it: the query that is to take its place.
SubqueryPlanner = Callable[[Tree, str, Scope], Tree]


@dataclass
class Resolver:
    scope: Scope
    plan_subquery: SubqueryPlanner
    outer: Scope | None = None
    aliases: Mapping[str, Tree] = field(default_factory=dict)  # the select list's, already resolved
    prefers_alias: Preference | None = None
    parameters: frozenset[str] = frozenset()  # of the lambdas around the expression

    def resolve(self, node: Tree) -> Tree:
        if syntax.is_a(node, "SUBQUERY"):
            inner = self.plan_subquery(node["subquery"]["node"], node["subquery_type"], self.scope)
            rest = syntax.rewrite_children({**node, "subquery": None}, self.resolve)
            return {**rest, "subquery": {**node["subquery"], "node": inner}}
        if syntax.is_a(node, "COLUMN_REF"):
            return {**self._column(node["column_names"]), "alias": node.get("alias", "")}
        if syntax.is_a(node, "LAMBDA") and node["syntax_type"] == "LAMBDA_KEYWORD":
            bound = self.parameters | syntax.mentioned_names(node["lhs"])
            return {**node, "expr": replace(self, parameters=bound).resolve(node["expr"])}
        if node.get("class") in ("STAR", "POSITIONAL_REFERENCE"):
            raise Undistributable("a * or #n inside an expression")
        if syntax.is_a(node, "FUNCTION") and (call := _as_plain_call(node)):
            return self.resolve(call)
        if self.prefers_alias and is_aggregate(node):  # its arguments are always columns
            return replace(self, prefers_alias=None).resolve(node)
        return syntax.rewrite_children(node, self.resolve)

    def _column(self, names: list[str]) -> Tree:
        first, *fields = names
        if first.lower() in self.parameters:
            return syntax.column(*names)
        alias = self.aliases.get(first.lower())
        if fields and (binding := self.scope.find(fields[0], first.lower())):
            found, fields = syntax.column(binding.unique), fields[1:]
        elif binding := self.scope.find(first):
            found = syntax.column(binding.unique)
            differs = alias and syntax.bare_column(alias) != binding.unique
            if alias and differs and self.prefers_alias and self.prefers_alias(binding):
                found = alias
        elif any(binding.table == first.lower() for binding in self.scope.qualified):
            raise Undistributable(f"the whole row {first} as a value")
        elif alias:
            found = alias
        elif first.lower() in KEYWORDS:
            return syntax.column(*names)
        elif self.outer:
            return replace(self, scope=self.outer, outer=None, aliases={})._column(names)
        else:
            raise Undistributable(f"a name that is no column of its FROM, {first}")
        is_hidden = self.parameters & syntax.mentioned_names(found)
        if is_hidden or (fields and "column_names" not in found):
            raise Undistributable(f"the alias {first} in a lambda or before a dot")
        return syntax.column(*found["column_names"], *fields) if fields else found

    def select_list(self, items: list[Tree]) -> Iterator[tuple[str, Tree]]:
        """Yields each column: the name that ORDER BY knows it by, and its expression."""
        aliases: dict[str, Tree] = {}
        for item in items:
            if syntax.is_a(item, "STAR"):
                yield from self._expand(item)
                continue
            resolved = {**replace(self, aliases=aliases).resolve(item), "alias": ""}
            alias = item.get("alias")
            if alias and aliases.setdefault(alias.lower(), resolved) is not resolved:
                raise Undistributable(f"two aliases {alias}")
            yield alias or item.get("column_names", [""])[-1], resolved

    def _expand(self, star: Tree) -> Iterator[tuple[str, Tree]]:
        bindings = self.scope.visible
        if table := star["relation_name"].lower():
            bindings = [binding for binding in self.scope.qualified if binding.table == table]
        if star["columns"] or star.get("expr") or star.get("rename_list") or not bindings:
            raise Undistributable("COLUMNS, RENAME or the fields of a struct")
        excluded = {("", name.lower()) for name in star.get("exclude_list", ())}
        for entry in star.get("qualified_exclude_list", ()):
            excluded.add((entry["table"].lower(), entry["column"].lower()))
        replaced = {entry["key"].lower(): entry["value"] for entry in star.get("replace_list", ())}
        for binding in bindings:
            name = binding.name.lower()
            if excluded.isdisjoint([("", name), (binding.table, name)]):
                value = self.resolve(replaced[name]) if name in replaced else None
                yield binding.name, value or syntax.column(binding.unique)


def _as_plain_call(call: Tree) -> Tree | None:
    """Spells out a call whose meaning depends on how its columns are named, if it is one."""
    *receiver, function = call["qualified_name"]["path"]
    arguments = call["arguments"]
    if receiver:  # as in url.lower()
        first = {"name": "", "expression": syntax.column(*receiver)}
        unqualified = {"schema": "", "catalog": "", "qualified_name": {"path": [function]}}
        return {**call, **unqualified, "arguments": [first, *arguments]}
    if function.lower() in ("struct_pack", "struct_insert", "struct_update", "alias"):
        start = 0 if function.lower() in ("struct_pack", "alias") else 1
        if not all(argument["name"] for argument in arguments[start:]):
            raise Undistributable(f"a {function} that takes its columns' names")
    return None
