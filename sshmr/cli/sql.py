"""`sshmr sql`."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.options import host_options, job_options, option, verbosity
from sshmr.cli.progress.watch import watch
from sshmr.cli.terminal import say, write_lines, write_results
from sshmr.coordinator.client import Client
from sshmr.errors import UsageError
from sshmr.inventory import Cluster, choose_cluster
from sshmr.job.flags import OUTPUT, WORK
from sshmr.query import job as queries
from sshmr.query.definitions import Definitions, count_queries

FORMATS = (*queries.FORMATS, "markdown")
_FORMAT = click.Choice(FORMATS, case_sensitive=False)
_FORMAT_HELP = f"{', '.join(FORMATS)}. Default: tsv, or a table on a terminal."
_FILE_HELP = "Reads statements from FILE, or - for stdin."
_work = partial(option, WORK)
EXAMPLES = """
    # Which URLs failed most in the last hour, on twenty servers?
    sshmr sql -H 'web[01-20]' --since 1h "
      select url, count(*) as hits
      from read_access_log('/var/log/nginx/access.log*')
      where status >= 500
      group by url order by hits desc limit 10"

    # Each host's own CSV files, joined with one from this machine
    sshmr sql -c cluster.yaml -o totals --output-format parquet "
      select region, sum(amount) from 'sales/*.csv'
      join read_csv(upload('cities.csv')) using (city) group by all"

    # Tables: read_csv, read_json, read_parquet, read_lines, read_access_log,
    # read_log, read_container_log, read_syslog, read_logfmt and read_regex.
    # Each also has _host and _file. With no query, a terminal gets a prompt.
"""


@click.command(cls=Subcommand, epilog=EXAMPLES)
@click.argument("query", required=False)
@host_options
@click.option("--spark", hidden=True)
@_work("-f", "--file", type=click.File("rb"), metavar="FILE", help=_FILE_HELP)
@_work("--explain", is_flag=True, help="Prints the stages and what each ships, and runs nothing.")
@option(OUTPUT, "--output-format", type=_FORMAT, metavar="NAME", help=_FORMAT_HELP)
@job_options(queries.OPTIONS)
@verbosity
def sql(
    query: str | None, file: BinaryIO | None, cluster: str | None, hosts: str | None, **options: Any
) -> int:
    """Answer one SELECT, in DuckDB's dialect, over the hosts' files."""
    queries.refuse_spark(options.pop("spark"))
    if query is not None and file:
        raise UsageError("give either a query or -f FILE", next="put the whole query in quotes")
    where = choose_cluster(cluster, hosts)
    console = _Console(**options)
    if query is None and not file and sys.stdin.isatty():
        return console.converse(where)
    # In an ASCII locale, the bytes of an argument arrive undecoded.
    stream = file or sys.stdin.buffer
    written = stream.read() if query is None else query.encode(errors="surrogateescape")
    text = written.decode("utf-8-sig", "surrogateescape")
    if query is not None or count_queries(text) < 2 or options["output"] not in (None, "-"):
        return console.answer(where, text)
    with Client(where, lasting=True) as client:
        return console.answer(client, text)


class _Console:
    """Answers statements, and remembers their views, macros and columns."""

    def __init__(self, explain: bool, quiet: bool, verbose: bool, **options: Any) -> None:
        self._explain, self._quiet, self._verbose = explain, quiet, verbose
        self._definitions = Definitions()
        self._columns: set[str] = set()
        self._format, self._is_printed = options["output_format"], options["output"] in (None, "-")
        if sys.stdout.isatty() and self._is_printed:
            if self._format == "parquet":
                raise UsageError("Parquet is not for a terminal", next="use -o, or redirect it")
            self._format = self._format or "table"
        if self._format == "markdown" and not self._is_printed:
            raise UsageError("Markdown is only printed", next="leave out -o, and redirect it")
        fetched = "table" if self._format == "markdown" else self._format
        self._options = options | {"output_format": fetched}

    def converse(self, cluster: Cluster) -> int:
        from sshmr.cli.prompt import prompt

        if not self._is_printed:
            raise UsageError("-o takes one query", next="give it, or leave out -o for a prompt")
        with Client(cluster, lasting=True) as client:
            client.log_in(queries.make_query_job(**self._options).host_timeout)
            answer = partial(self.answer, client)
            prompt(answer, lambda: [*self._columns, *(name for _, name in self._definitions)])
        return 0

    def answer(self, where: Client | Cluster, text: str) -> int:
        status, definitions = 0, self._definitions
        start = partial(watch, where, quiet=self._quiet, verbose=self._verbose)
        only_one = isinstance(where, Cluster) or self._format == "parquet"
        tell = (lambda _: None) if self._quiet else say
        for query in definitions.queries_of(text, only_one):
            job = queries.make_query_job(**self._options)  # so that --since 15m is as of now
            if self._explain:
                write_lines(queries.explain_query(query, job, definitions, where))
                continue
            ending, compiler = queries.run_query(query, job, definitions, self._write, start, tell)
            self._columns.update(name for table in compiler.tables for name in table.visible_names)
            status = max(status, ending)
        return status

    def _write(self, blocks: Iterator[bytes]) -> None:
        if self._format not in ("table", "markdown"):
            return write_results(blocks)
        from sshmr.cli.table import aligned, markdown

        rows = (line.split("\t") for block in blocks for line in block.decode().split("\n")[:-1])
        width = shutil.get_terminal_size().columns
        write_lines(markdown(rows) if self._format == "markdown" else aligned(rows, width))
