"""Takes a query from its text to stages, in two halves: before the files are known, and after."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone

from sshmr.errors import UsageError
from sshmr.query import syntax
from sshmr.query.binder import Binder, Column, Rejected
from sshmr.query.definitions import Definitions
from sshmr.query.fetching import Fetching
from sshmr.query.planner import relations
from sshmr.query.planner.builder import Builder
from sshmr.query.planner.queries import plan_statement
from sshmr.query.planner.relations import Cte, Place, Relation, Rewrite, Scan, Size, Term
from sshmr.query.planner.stages import StageBuilder
from sshmr.query.results import COPY_OPTIONS, ResultFormat
from sshmr.query.syntax import Tree, is_volatile
from sshmr.query.tables.base import HIDDEN, Guesses, InputTable, bind_by_guessing
from sshmr.query.tables.references import References
from sshmr.query.tables.schema import zones
from sshmr.query.tables.schema.text import names_in
from sshmr.query.tables.schema.usage import Usage
from sshmr.query.text_uses import check_uses_of_text
from sshmr.worker.logs.zone import zone_macro
from sshmr.worker.sql.model import Query
from sshmr.worker.sql.quoting import literal, name
from sshmr.worker.sql.sample import SampleSpec

# Each function that reads the clock, in terms of the job's one time.
_CLOCK = {
    **dict.fromkeys(("now", "get_current_timestamp", "transaction_timestamp"), "() AS {}"),
    **dict.fromkeys(("current_date", "today"), "() AS {}::DATE"),
    "current_localtimestamp": "() AS {}::TIMESTAMP",
    "current_localtime": "() AS {}::TIMESTAMP::TIME",
    "get_current_time": "() AS {}::TIMETZ",
    "age": "(a) AS system.main.age({}::DATE::TIMESTAMP, a), (a, b) AS system.main.age(a, b)",
}
_ALSO_READ_THE_CLOCK = ("ago", "current_timestamp", "current_time", "localtime", "localtimestamp")
Places = Sequence[tuple[str, str | None]]  # each file's path and host


class Compiler:
    """One query. It is bound to samples of its tables, perhaps several times, and compiled."""

    rewrites = Rewrite.ALL

    def __init__(self, binder: Binder, text: str, skip_bad: bool, definitions: Definitions) -> None:
        self._binder, self.zone = binder, zones.set_own_zone(binder)
        tree = definitions.expand(binder, _one_select(binder, text))
        references = References(binder, tree, skip_bad)
        self._tree, self.tables = references.query, references.tables
        self._usage = Usage(self._tree, len(self.tables))
        self.columns: list[Column] = []
        self.table_starts: list[tuple[int, str]] = []  # these two are as in `Query`
        self.hostless: list[tuple[int, int]] = []

    def sample_spec(self, table: InputTable, budget: int | None, tolerant: bool) -> SampleSpec:
        """Returns what the hosts should find out about the table."""
        options, names = table.options, self._usage.names
        wanted: list[str] | None = sorted(names | {re.sub(r"_\d+$", "", name) for name in names})
        if options.all_varchar or options.columns:
            wanted = []
        elif options.normalize_names or self._usage.has_unnamed:
            wanted = None
        return SampleSpec(
            reading=table.reading,
            spelling=options.spelling,
            wanted=wanted,
            budget=budget,
            cells=table.cells_query(),
            tolerant=tolerant,
        )

    def bind(self, samples: zones.Samples, paths: Mapping[str, list[str]]) -> None:
        """Settles the tables' columns, and checks the query against them."""
        binder, now = self._binder, datetime.now(timezone.utc)
        self._job_clock = self._clock(f"(TIMESTAMPTZ '{now.isoformat()}')")

        def bind_with(wants_instants: bool, guesses: Guesses) -> None:
            for table in self.tables:
                table.usage, table.wants_instants = self._usage, wants_instants
                table.settle(binder, samples[table.name], paths[table.name], guesses[table])
                table.columns = binder.describe(relations.no_rows(table.columns), view=table.name)
            self._bound = _with_columns_hidden(self._tree, {t.name: t for t in self.tables})
            self.columns = binder.describe(binder.render(self._bound))

        def settle(wants_instants: bool) -> None:
            if error := bind_by_guessing(self.tables, lambda some: bind_with(wants_instants, some)):
                raise self._mistake(error)

        settle(wants_instants=False)
        if abroad := [table for table in self.tables if zones.may_be_abroad(table, samples)]:
            clock = self._clock("to_timestamp(random())")
            uses = zones.TimeUses(binder, self._bound, clock)
            if hosts := uses.host_zones(abroad, samples):
                settle(wants_instants=uses.meets_instant and not uses.is_read_as_written)
                self._bound = uses.guarded(binder, self._bound, hosts)
                left = zones.TimeUses(binder, self._bound, clock)
                if left.meets_instant or left.casts_text:
                    raise uses.refusal(hosts, self.zone)
        if not all(table.is_certain for table in self.tables) and self._skips_a_scan():
            for table in self.tables:
                table.is_undecided = True
        check_uses_of_text(binder, self._bound, self.tables)

    def _skips_a_scan(self) -> bool:
        """Whether DuckDB would answer without reading, so that no map could test the sample.

        It does so for `WHERE user = 'bob'` if there is no such column, since `user` is a constant.
        """
        views = {}
        for table in self.tables:
            items = (f"range::VARCHAR::{type_} AS {name(c)}" for c, type_ in table.columns)
            views[table.name] = f"SELECT {', '.join(items)} FROM range(9) OFFSET 0"
        plan = self._binder.plan(self._bound, views, optimize=True)
        return any(node.get("type") == "LOGICAL_EMPTY_RESULT" for node in syntax.walk(plan))

    def _clock(self, instant: str) -> str:
        """Returns the macros that set the clock to `instant`, if the query reads it."""
        called = self._usage.names.union(map(syntax.function_name, syntax.walk(self._tree)))
        if called.isdisjoint([*_CLOCK, *_ALSO_READ_THE_CLOCK]):
            return ""
        return "".join(f'\nCREATE MACRO "{n}"{m.format(instant)};' for n, m in _CLOCK.items())

    def _mistake(self, error: Rejected) -> UsageError:
        """Rewords DuckDB's report, and adds what sshmr knows of the cause."""
        message = error.summary.replace("Values list", "the table")  # as DuckDB calls a view
        for table in self.tables:
            message = message.replace(table.name, table.label)
        texts = [
            (bool(doubt.unsafe), f"{'.'.join(names_in(path))} is text, because {doubt.why}")
            for table in (self.tables if re.search("VARCHAR|JSON|not a struct", message) else ())
            for path, doubt in table.doubts.items()
            if names_in(path)[-1].lower() in self._usage.names
        ]
        notes = "\n".join(note for misleads, note in texts if misleads == max(texts)[0])
        if (kind := error.fields.get("exception_type")) == "Permission":
            return UsageError(
                "a query reads files only through sshmr's own tables",
                next="use read_csv, read_json, read_parquet, read_lines or a table of logs",
            )
        if (kind, error.fields.get("type")) == ("Catalog", "Table"):
            advice = "name files as 'data/*.csv', or as read_lines('logs/*'), in single quotes"
            return UsageError(f"there is no table {error.fields['name']}", next=advice)
        known = {name.lower() for table in self.tables for name in table.visible_names}
        missing = [n for n in self._usage.names - known if f'"{n}"' in message.lower()]
        is_unknown = error.fields.get("error_subtype") == "COLUMN_NOT_FOUND"
        if is_unknown and (left := error.fields["name"]).lower() in HIDDEN:
            return UsageError(f"* leaves out {left}", next=f"in the subquery, select *, {left}")
        if kind == "Binder" and set(missing).difference(HIDDEN):
            columns = "\n".join(f"{t.label}: {', '.join(t.visible_names)}" for t in self.tables)
            if is_unknown:
                message = f"there is no column {error.fields['name']}"
            sampled = {table.kind for table in self.tables if not table.is_certain}
            why = "only the first lines were sampled; sample_size = -1 finds every key"
            note = why if sampled & {"json", "logfmt"} else ""
            return UsageError(message, columns=columns, note=note)
        first, _, more = message.partition("\n")
        return UsageError(first, detail="\n".join(more.split("\n")[:6]).strip(), note=notes)

    def needed_files(self, places: Mapping[str, Places]) -> dict[str, set[int]]:
        """Returns, for the tables with columns from their paths, the files that can matter."""
        tables = [t for t in self.tables if self._usage.names & set(map(str.lower, t.per_file))]
        if not tables or is_volatile(self._tree) or Rewrite.FILES not in self.rewrites:
            return {}
        builder = self._builder(Rewrite.DISTRIBUTE | Rewrite.FILTER | Rewrite.SUBQUERY, {})
        root = plan_statement(builder, self._bound)
        self._binder.rows(f"BEGIN; {self._job_clock} SELECT 1")
        try:
            return {t.name: _needed_files(builder, root, t, places[t.name]) for t in tables}
        finally:
            self._binder.rows("ROLLBACK")

    def compile(
        self, rows: Mapping[str, float], partitions: int, output: ResultFormat, fetching: Fetching
    ) -> tuple[Query, Relation]:
        """Returns the query as tasks run it, and its result. `rows` are each table's, roughly."""
        rewrites = self.rewrites
        if is_volatile(self._tree):  # each of these computes some rows twice
            rewrites &= ~(Rewrite.FETCH | Rewrite.SUBQUERY)
        if output.format == "parquet" or output.stays_remote:  # sorted parts could not be joined
            rewrites &= ~Rewrite.RANGES
        builder = self._builder(rewrites, rows, partitions)
        builder.most_rows = fetching.most_rows
        builder.compute = lambda one, *how: fetching.fetch(one, self._as_query(one, 1, None), *how)
        root = plan_statement(builder, self._bound)
        if output.format == "parquet" and not output.is_folder:
            root = builder.whole(root, "to be one Parquet file")
        return self._as_query(root, partitions, output), root

    def compile_whole(self, output: ResultFormat) -> Query | None:
        """Returns the query as it is, for one map that has all the files, if those allow it."""
        if Rewrite.ONE_HOST not in self.rewrites or {t.kind for t in self.tables} != {"parquet"}:
            return None
        builder, sql = self._builder(Rewrite.NONE, {}), self._binder.render(self._bound)
        root = builder.query(sql, builder.referenced(self._bound), Place.MAPS)
        root.note = relations.AS_WRITTEN
        query = self._as_query(root, 1, output)
        return None if any(table["checks"] for table in query["tables"].values()) else query

    def _builder(self, rewrites: Rewrite, rows: Mapping[str, float], parts: int = 1) -> Builder:
        builder = Builder(self._binder, parts, rewrites)
        for table in self.tables:
            size = Size(count := rows.get(table.name, 0), count)
            builder.relations[table.name] = Scan(table.name, table.columns, Place.MAPS, size)
        return builder

    def _as_query(self, root: Relation, partitions: int, output: ResultFormat | None) -> Query:
        """Without an `output`, the result is a small table for later steps to read."""
        layout = StageBuilder(root, partitions, prune=Rewrite.PRUNE in self.rewrites)
        tables = {table.name: table for table in self.tables}
        scans = [one for one in relations.in_order(root) if isinstance(one, Scan)]
        of_uploads = zone_macro() if any(table.sources.upload for table in self.tables) else ""
        return Query(
            prelude=f"SET TimeZone = {literal(self.zone)};{of_uploads}{self._job_clock}",
            tables={one.name: tables[one.name].compile(layout.columns(one)) for one in scans},
            table_starts=self.table_starts,
            hostless=self.hostless,
            broadcast=layout.small_tables,
            stages=layout.stages(output.select_list if output else relations.packing),
            copy_options=COPY_OPTIONS[output.format if output else "parquet"],
            header="",
        )


def _one_select(binder: Binder, text: str) -> Tree:
    """Parses the text, and refuses anything but one SELECT without parameters."""
    try:
        text.encode()
        statements = binder.parse(text)
    except UnicodeEncodeError:
        raise UsageError("the query is not valid UTF-8") from None
    except Rejected as error:
        if error.fields.get("error_type") == "not implemented":
            raise UsageError(
                "the query must be one SELECT",
                next="-o and --output-format write the result to files; "
                "a PIVOT must list its values, as in ON year IN (2025, 2026)",
            ) from None
        place = ""
        if (position := error.fields.get("position")) is not None:  # in bytes
            before = text.encode()[: int(position)].decode(errors="ignore")
            start = before.rfind("\n") + 1
            line = text[start:].partition("\n")[0].replace("\t", " ")
            place = f"{line}\n{' ' * (len(before) - start)}^"
        raise UsageError(error.summary, query=place) from None
    if len(statements) != 1:
        raise UsageError("the query must be one SELECT" if statements else "the query is empty")
    if any(syntax.is_a(node, "PARAMETER") for node in syntax.walk(statements)):
        raise UsageError("the query has a parameter, such as $1 or ?", next="write its value")
    return statements[0]


def _with_columns_hidden(query: Tree, tables: Mapping[str, InputTable]) -> Tree:
    """Keeps _host and _file out of each * and NATURAL JOIN over a table."""
    node = syntax.rewrite_children(query, lambda child: _with_columns_hidden(child, tables))
    if node.get("type") != "SELECT_NODE":
        return node
    hidden = [
        {"table": leaf["alias"], "column": column}
        for leaf in syntax.leaves(node["from_table"])
        if leaf.get("table_name") in tables
        for column in tables[leaf["table_name"]].hidden
    ]
    joins = list(syntax.walk(node["from_table"], into_queries=False))
    if hidden and any(join.get("ref_type") == "NATURAL" for join in joins):
        column = hidden[0]["column"]
        raise UsageError(f"NATURAL JOIN would compare {column} too", next="join with USING")
    joined_on = {column.lower() for join in joins for column in join.get("using_columns", ())}
    for star in syntax.walk(node["select_list"], into_queries=False):
        if syntax.is_a(star, "STAR") and not star["expr"]:
            named = {column.lower() for column in star["exclude_list"]} | joined_on
            named.update(entry["column"].lower() for entry in star["qualified_exclude_list"])
            table = star["relation_name"].lower()
            own = (entry for entry in hidden if table in ("", entry["table"].lower()))
            star["qualified_exclude_list"] += [e for e in own if e["column"] not in named]
    return node


def _needed_files(builder: Builder, root: Relation, table: InputTable, places: Places) -> set[int]:
    """Returns the numbers of the table's files whose rows can reach the plan's `root`.

    The conditions are tested on a table with one row for each file, as far up the plan as each step
    works row by row. A file is needed if its row reaches any other step.
    """
    paths = ", ".join(literal(path) for path, _ in places)
    hosts = ", ".join("NULL" if host is None else literal(host) for _, host in places)
    rows = f"unnest([{paths}]) AS path, unnest([{hosts}]::VARCHAR[]) AS host"
    listing = Term(f"FROM (SELECT {rows}, unnest(range({len(places)})) AS _number)")
    number = {"_number": Term.of("_number")}
    items = {column: Term(sql) for column, sql in table.per_file.items()} | number
    views = {builder.relations[table.name]: (relations.select_sql(items, listing), set(items))}
    ends = [root]
    for relation in relations.in_order(root):
        reads = relation.reads
        if isinstance(relation, Cte) and relation.conditions is not None and reads[0] in views:
            sql, known = views[reads.pop(0)]
            others = set(relation.inputs[0].names) - known
            tests = [c for c in relation.conditions if not (c.uses & others or c.subqueries)]
            where = Term.join(" AND ", tests).sql or "true"
            items = {n: t for n, t in (relation.items or {}).items() if t.column in known} | number
            source = Term(f"FROM ({sql}) WHERE {where}")
            views[relation] = relations.select_sql(items, source), set(items)
        ends += reads
    if reached := [f"SELECT _number FROM ({views[end][0]})" for end in ends if end in views]:
        with suppress(Rejected):  # the job will say why
            return {row["_number"] for row in builder.binder.rows(" UNION ".join(reached))}
    return set(range(len(places)))
