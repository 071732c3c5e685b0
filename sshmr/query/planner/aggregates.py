"""Plans GROUP BY: partial aggregates where the rows are, and the final ones after a shuffle.

    SELECT k, count(*) FROM t GROUP BY k   ->   SELECT k, count(*) AS n FROM t GROUP BY k
                                                SELECT k, sum(n) FROM shuffled GROUP BY k

An aggregate such as median has no small state. Each distinct value then travels with its count.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sshmr.query import syntax
from sshmr.query.planner import relations
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.relations import Relation, Rewrite, Size, Term, Undistributable
from sshmr.query.planner.subqueries import Correlation
from sshmr.query.syntax import Tree


class Grouping:
    """Collects a SELECT's keys and aggregates, and then computes them."""

    def __init__(self, builder: Builder, keys: Sequence[Tree], sets: list[list[int]]) -> None:
        self._builder = builder
        self._names: dict[str, str] = {}  # by fingerprint
        self._keys: dict[str, Tree] = {}
        self._calls: dict[str, Tree] = {}
        names = [self._name(key, self._keys, "key") for key in keys]
        self._sets = [list(dict.fromkeys(names[index] for index in one)) for one in sets] or [[]]

    def _name(self, expression: Tree, among: dict[str, Tree], stem: str) -> str:
        print_ = syntax.fingerprint(expression)
        if print_ not in self._names:
            self._names[print_] = syntax.bare_column(expression) or self._builder.fresh(stem)
            among[self._names[print_]] = expression
        return self._names[print_]

    def over_groups(self, node: Tree) -> Tree:
        """Returns the expression in terms of the columns that `compute` gives."""
        if syntax.is_query(node) or syntax.is_a(node, "CONSTANT"):
            return node
        if node.get("type") == "GROUPING_FUNCTION":
            name = self._name(syntax.rewrite_children(node, self.over_groups), self._calls, "value")
        elif syntax.is_aggregate(node):
            name = self._name(node, self._calls, "value")
        elif "class" in node and self._names.get(print_ := syntax.fingerprint(node)) in self._keys:
            name = self._names[print_]
        else:
            return syntax.rewrite_children(node, self.over_groups)
        return {**syntax.column(name), "alias": node.get("alias", "")}

    def compute(self, source: Relation, correlation: Correlation | None = None) -> Relation:
        """With a correlation, the partial results are those that any outer row could need."""
        builder = self._builder
        if syntax.has_unnest(list(self._keys.values())):
            raise Undistributable("GROUP BY unnest")
        source = builder.extend(source, {n: builder.term(key) for n, key in self._keys.items()})
        values = {name: builder.term(call) for name, call in self._calls.items()}
        common = [key for key in self._keys if all(key in one for one in self._sets)]
        linked = [c for c in source.names if correlation and c.lower() in correlation.names]
        size, partial = source.size.grouped() if self._keys else Size(1, 1), None
        if Rewrite.COMBINE in builder.rewrites and not builder.is_grouped(source, common):
            partial = _Partial(builder, source, is_one_group=not (common or correlation))
            if finals := self._combine(partial, values):
                source, values = partial.compute([*dict.fromkeys([*self._keys, *linked])]), finals
        source = correlation.apply(source) if correlation else source
        source = builder.grouped(source, common, "for an aggregate over all rows")
        source = partial.expanded(source) if partial else source
        items = {**{key: Term.of(key) for key in self._keys}, **values}
        items = items or {builder.fresh("value"): Term("count(*)")}
        result = builder.select(source, items, _group_by(self._sets))
        result.size = size
        return result

    def _combine(self, partial: "_Partial", values: Mapping[str, Term]) -> dict[str, Term] | None:
        """Returns the terms that finish the partial results, if every aggregate has such."""
        finals = dict(values)
        calls = {n: c for n, c in self._calls.items() if c["type"] != "GROUPING_FUNCTION"}
        types = self._builder.types_of(partial.source, [values[name] for name in calls])
        for (name, call), type_name in zip(calls.items(), types, strict=True):
            final = relations.can_carry(type_name) and partial.add(call, values[name], type_name)
            if not final:
                return None
            finals[name] = Term.format("CAST({} AS {})", final, Term(type_name))
        return finals or (self._keys and {key: Term.of(key) for key in self._keys}) or None


def _group_by(sets: Sequence[Sequence[str]]) -> Term:
    lists = [Term.join(", ", map(Term.of, keys)) for keys in sets]
    if len(lists) == 1:
        return Term.format("GROUP BY {}", lists[0] if lists[0].sql else Term("()"))
    bracketed = (Term.format("({})", keys) for keys in lists)
    return Term.format("GROUP BY GROUPING SETS ({})", Term.join(", ", bracketed))


@dataclass
class _Partial:
    builder: Builder
    source: Relation
    is_one_group: bool  # so all its rows would go to one task
    keys: dict[str, Term] = field(default_factory=dict)  # the arguments that travel as they are
    values: dict[str, Term] = field(default_factory=dict)
    count: Term | None = None  # how often those arguments occur, where that matters

    def compute(self, keys: list[str]) -> Relation:
        builder, keys = self.builder, [*keys, *self.keys]
        items = {**{key: Term.of(key) for key in keys}, **self.values}
        combined = builder.select(builder.extend(self.source, self.keys), items, _group_by([keys]))
        combined.size = self.source.size.grouped() if keys else Size(1, 1)
        return combined

    def expanded(self, source: Relation) -> Relation:
        """Repeats each row by its count. Only the first copy keeps the other partial results."""
        if not self.count or self.count.column not in source.names:
            return source
        once = {name: Term.format("if(_copy = 0, {}, NULL)", Term.of(name)) for name in self.values}
        clauses = Term.format(f"FROM {source.name}, range({{}}) _copies(_copy)", self.count)
        return self.builder.step([source], {**source.terms(), **once}, clauses)

    def add(self, call: Tree, whole: Term, type_name: str) -> Term | None:
        """Returns the term that gives the aggregate's value from the partial results."""
        builder, function = self.builder, call["function_name"].lower()
        arguments = syntax.arguments(call)
        if call["order_bys"]["orders"] or call.get("export_state") or syntax.is_volatile(call):
            return None
        if call["distinct"]:
            return builder.term(self._over_keys(call))
        if function in syntax.BY_VALUE and self.is_one_group and not whole.subqueries:
            self.count = self.count or self._value(Term("count(*)"))
            return builder.term(self._over_keys(call))
        if function in ("count", "count_star"):
            return Term.format("coalesce(sum({}), 0)", self._value(whole))
        combining = "sum" if function in ("count_if", "countif") else function
        if combining in syntax.SELF_COMBINING and len(arguments) == 1:
            return Term.format(combining + "({})", self._value(whole))
        if function in syntax.BY_EXTREME and len(arguments) == 2:
            (by_type,) = builder.types_of(self.source, [builder.term(arguments[1])])
            if not relations.can_carry(by_type):
                return None
            value, by = map(builder.term, arguments)
            chosen = builder.term(call["filter"]) if call["filter"] else Term("true")
            template = syntax.BY_EXTREME[function] + "({}) FILTER (({}) IS NOT NULL AND {})"
            extreme = self._value(Term.format(template, by, value, chosen))
            return Term.format(function + "({}, {})", self._value(whole), extreme)
        if function in syntax.WITH_STATE and type_name in ("DOUBLE", "BIGINT"):
            # A state travels as text, and regains its type from the same call over no rows.
            state = self._value(Term.format("CAST({} EXPORT_STATE AS VARCHAR)", whole))
            used = [column for column in self.source.columns if column.name in whole.uses]
            like = Term(f"(SELECT {whole.sql} EXPORT_STATE FROM ({relations.no_rows(used)}))")
            final = Term.format("finalize(combine_aggr(cast_to_type({}, {})))", state, like)
            is_count = function in ("approx_count_distinct", "regr_count")
            return Term.format("coalesce({}, 0)", final) if is_count else final
        return None

    def _value(self, term: Term) -> Term:
        self.values[name := self.builder.fresh("partial")] = term
        return Term.of(name)

    def _over_keys(self, call: Tree) -> Tree:
        def as_key(expression: Tree) -> Tree:
            if not syntax.mentioned_names(expression):
                return expression
            self.keys[name := self.builder.fresh("distinct")] = self.builder.term(expression)
            return syntax.column(name)

        arguments = [{**a, "expression": as_key(a["expression"])} for a in call["arguments"]]
        return {**call, "arguments": arguments, "filter": call["filter"] and as_key(call["filter"])}
