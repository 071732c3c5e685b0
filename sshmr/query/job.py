"""A query as a job: its options, and the ways to run it or only to plan it."""

import glob
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from sshmr.coordinator.client import Client
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.lifecycle import open_job, run_job
from sshmr.coordinator.output.manifest import warn_of_cautions
from sshmr.coordinator.planned import Consumer
from sshmr.errors import JobFailed, UsageError
from sshmr.inventory import Cluster
from sshmr.job.flags import LIMITS
from sshmr.job.options import Job, job_flags, make_job
from sshmr.job.plan import HERE
from sshmr.query import values
from sshmr.query.binder import Binder
from sshmr.query.compiler import Compiler
from sshmr.query.definitions import Definitions
from sshmr.query.planning import Input, QueryJob
from sshmr.query.table import Table
from sshmr.query.tables.advice import in_sql_terms
from sshmr.report.wording import describe_moves
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord
from sshmr.wording import counted, size
from sshmr.worker.sql import engine
from sshmr.worker.sql.model import ONE_TASK, UNSAMPLED, Query, Statement

T = TypeVar("T")

FORMATS = ("tsv", "csv", "jsonl", "parquet")
OPTIONS = (
    *("modified_since", "since", "until", "skip_bad", "incremental", "output", "keep_remote"),
    *(name for name, flag in job_flags().items() if flag.heading == LIMITS),
)
_NEEDLESS_QUOTES = re.compile(r"""('[^']*')|"([a-z_][a-z0-9_]*)"(?!")""")


def refuse_spark(master: str | None) -> None:
    if master is not None:
        raise UsageError(
            "a query does not run on Spark: its tasks are DuckDB, which sshmr's own scheduler runs",
            next="leave out --spark, or use Spark SQL",
        )


def make_query_job(**options: Any) -> Job:
    # Every host must have the very same DuckDB, or their hashes and states could differ.
    # Its version is read from a folder's name, which is much quicker than importlib.metadata.
    patterns = (os.path.join(glob.escape(folder), "duckdb_cli-*.dist-info") for folder in sys.path)
    found = next((path for pattern in patterns for path in glob.glob(pattern)), "")
    pin = found and f"=={found.removesuffix('.dist-info').rpartition('-')[2]}"
    # Without one, the binder says that DuckDB is missing.
    # The requirement goes in afterwards, since checking it would import `packaging`.
    return replace(make_job(**options, program="sql"), packages=(engine.PACKAGE + pin,))


def _prepared(compiler: Compiler, text: str, job: Job) -> Job:
    if (job.since, job.until) != (None, None):
        taken = [table.take_window(job.since, job.until) for table in compiler.tables]
        if taken and not any(taken):
            message = "--since and --until do not apply to CSV, Parquet or uploads"
            raise UsageError(message, next="put the time in a WHERE")
    reads_stdin = any("-" in table.sources.upload for table in compiler.tables)
    return replace(job, query=text, upload=("-",) if reads_stdin else ())


@in_sql_terms()
def run_query(
    text: str,
    job: Job,
    definitions: Definitions,
    consume: Consumer,
    start: Callable[[Job, Callable[[Fleet], QueryJob]], T],
    on_restart: Callable[[str], None] = lambda why: None,
) -> tuple[T, Compiler]:
    """`start` runs a new job. It is called again if a value proves the first sample too small."""
    with Binder() as binder:
        compiler = Compiler(binder, text, job.skip_bad, definitions)
        job = _prepared(compiler, text, job)
        inputs: list[Input] = []
        failure: JobFailed | None = None

        def program(fleet: Fleet) -> QueryJob:
            made = QueryJob(fleet, consume, compiler, earlier=inputs)
            inputs[:], made.earlier_error = made.inputs, failure
            return made

        try:
            return start(job, program), compiler
        except JobFailed as error:
            can_repeat = not any(table.sources.can_be_read_once for table in compiler.tables)
            is_guessed = not all(one.is_sampled_whole for one in inputs)
            if can_repeat and is_guessed and error.message.startswith(engine.FAILED):
                failure = JobFailed(error.message, **error.details)  # of no task of the next job
            elif not (ONE_TASK in error.details or (UNSAMPLED in error.details and can_repeat)):
                raise
            why = ": ".join(filter(None, [error.details.get("input"), error.message]))
            how = "with the types inferred from every record"
            on_restart(f"{why}; starting again, {'in tasks' if ONE_TASK in error.details else how}")
        return start(job, program), compiler


def fetch(client: Client, text: str, definitions: Definitions, options: dict[str, Any]) -> Table:
    """Runs a query for the library. With `output`, the rows are there, and not in the result."""
    if not isinstance(text, str):
        raise UsageError(f"a query is a string, not {type(text).__name__}")
    for name in options.keys() - {*OPTIONS, "output_format"}:
        raise UsageError(f"{name}= has no meaning for a query", options=", ".join(OPTIONS))
    if options.get("output") in (None, "-"):
        if options.get("output_format"):
            raise UsageError("output_format= needs output=", next="or use the result's rows")
        options = {**options, "output_format": "rows"}
    elif options.get("output_format") not in (None, *FORMATS):
        raise UsageError(f"output_format= is one of {', '.join(FORMATS)}")
    rows: list[Any] = []
    if _close_engines not in client.on_close:
        client.on_close.append(_close_engines)

    def consume(blocks: Iterator[bytes]) -> None:
        rows.extend(values.parse_json(blocks))

    def start(job: Job, program: Callable[[Fleet], QueryJob]) -> Manifest:
        return run_job(client, job, program, JobRecord.create())

    table = Table([], [], [], {}, "UTC")  # for a text that only defines
    for query in definitions.queries_of(text, only_one=True):
        job = make_query_job(**options)
        manifest, compiler = run_query(query, job, definitions, consume, start)
        warn_of_cautions(manifest)
        names, types = map(list, zip(*compiler.columns, strict=True))
        typed = values.typed_rows(rows, types) if options.get("output_format") == "rows" else None
        table = Table(names, types, typed, manifest, compiler.zone)
    return table


async def _close_engines() -> None:
    engine.Engine.close_idle()


@in_sql_terms()
def explain_query(
    text: str, job: Job, definitions: Definitions, cluster: Client | Cluster
) -> list[str]:
    with Binder() as binder:
        compiler = Compiler(binder, text, job.skip_bad, definitions)
        with open_job(cluster, _prepared(compiler, text, job)) as fleet:
            program = QueryJob(fleet, lambda blocks: None, compiler)
            plan = fleet.run(program.set_up_and_plan)
    query = plan.settings
    assert query
    lines = []
    for table, files in ((one.table, one.files) for one in program.inputs):
        total = size(sum(file.first["size"] for file in files))
        lines.append(f"{table.name} = {table.label}: {counted(len(files), 'file')}, {total}")
        lines.append(f"  reads {', '.join(map(' '.join, table.ever_used.items())) or 'no column'}")
    if plan.pruned_files:
        left_out = counted(plan.pruned_files, "file")
        lines.append(f"{left_out} left out, whose paths fail the conditions")
    assert fleet.packages
    lines += map(" ".join, describe_moves(plan.downloads, fleet.packages.receipt()))
    where = "on this machine" if list(plan.slots) == [HERE] else "where the files are"
    maps = f"map: {counted(len(plan.maps), 'task')}, {where}"
    if "threads" in query:
        maps = f"map: one DuckDB on {counted(query['threads'], 'slot')}, since one host has all"
    return [*lines, *describe_stages(query, maps)]


def describe_stages(query: Query, maps: str) -> Iterator[str]:
    for name, small in query["broadcast"].items():
        yield f"{name} = {small['note']}, sent to every host"
    for number, stage in enumerate(stages := query["stages"]):
        yield f"reduce {number}: {counted(stage['partitions'], 'partition')}" if number else maps
        for statement in stage["statements"]:
            for name, sql in statement["steps"]:
                yield f"  {name} = {_plain(sql)}"
                yield from (f"    {note}" for note in [statement["notes"].get(name)] if note)
            partitions = stages[number + 1]["partitions"] if statement["shuffle"] else 0
            yield f"  {_destination(statement, partitions)}"
        if stage["carried"]:
            yield f"  passes on {', '.join(stage['carried'])}"


def _destination(statement: Statement, partitions: int) -> str:
    columns = ", ".join(statement["columns"]) or "rows without columns"
    if not (shuffle := statement["shuffle"]):
        return f"writes the result: {columns}"
    note, keys = statement["notes"].get(shuffle, ""), _plain(", ".join(statement["keys"]))
    where = f"gathered in one task {note}"
    if keys or statement["copies"] > 1:
        where = f"{note or f'shuffled by {keys}'} into {partitions} partitions"
    return f"ships {columns} as {shuffle}, {where}"


def _plain(sql: str) -> str:
    return _NEEDLESS_QUOTES.sub(lambda match: match[1] or match[2], sql)
