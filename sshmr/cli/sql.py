"""`sshmr sql`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.options import host_options, job_options, option, verbosity
from sshmr.cli.progress.watch import watch
from sshmr.cli.terminal import say, write_lines, write_results
from sshmr.errors import UsageError
from sshmr.inventory import choose_cluster
from sshmr.job.flags import OUTPUT, WORK
from sshmr.query import job as queries

EXAMPLES = """
    # Which URLs failed most in the last hour, on twenty servers?
    sshmr sql -H 'web[01-20]' "
      select url, count(*) as hits
      from read_access_log('/var/log/nginx/access.log*')
      where status >= 500 and time > now() - interval 1 hour
      group by url order by hits desc limit 10"

    # Each host's own CSV files, joined with one from this machine
    sshmr sql -c cluster.yaml -o totals --output-format parquet "
      select region, sum(amount) from 'sales/*.csv'
      join read_csv(upload('cities.csv')) using (city) group by all"

    # Tables: read_csv, read_json, read_parquet, read_lines, read_access_log,
    # read_syslog, read_logfmt and read_regex. Each also has _host and _file.
"""


@click.command(cls=Subcommand, epilog=EXAMPLES, no_args_is_help=True)
@click.argument("query", required=False)
@host_options
@click.option("--spark", hidden=True)
@option(
    WORK,
    "-f",
    "--file",
    type=click.File("rb"),
    metavar="FILE",
    help="Reads the query from FILE, or - for stdin.",
)
@option(
    WORK, "--explain", is_flag=True, help="Prints the stages and what each ships, and runs nothing."
)
@option(
    OUTPUT,
    "--output-format",
    type=click.Choice(queries.FORMATS, case_sensitive=False),
    metavar="NAME",
    help=f"{', '.join(queries.FORMATS)}. Default: tsv, or a table on a terminal.",
)
@job_options(queries.OPTIONS)
@verbosity
def sql(
    query: str | None,
    file: BinaryIO | None,
    cluster: str | None,
    hosts: str | None,
    spark: str | None,
    explain: bool,
    quiet: bool,
    verbose: bool,
    **options: Any,
) -> int:
    """Answer one SELECT, in DuckDB's dialect, over the hosts' files."""
    queries.refuse_spark(spark)
    if (query is None) == (file is None):
        raise UsageError("give either a query or -f FILE", next="put the whole query in quotes")
    # In an ASCII locale, the bytes of an argument arrive undecoded.
    written = file.read() if file else (query or "").encode(errors="surrogateescape")
    text = written.decode("utf-8-sig", "surrogateescape")
    where = choose_cluster(cluster, hosts)
    if sys.stdout.isatty() and options["output"] in (None, "-"):
        if options["output_format"] == "parquet":
            raise UsageError(
                "Parquet is not for a terminal", next="use -o, or redirect it to a file"
            )
        options["output_format"] = options["output_format"] or "table"
    job = queries.make_query_job(**options)
    if explain:
        write_lines(queries.explain_query(text, job, where))
        return 0

    consume = _write_table if job.output_format == "table" else write_results
    start = partial(watch, where, quiet=quiet, verbose=verbose)
    return queries.run_query(text, job, consume, start, lambda why: None if quiet else say(why))[0]


def _write_table(blocks: Iterator[bytes]) -> None:
    """Writes whole lines of TSV, the first of which is the header, in aligned columns."""
    from sshmr.cli.table import aligned

    lines = (line for block in blocks for line in block.decode().split("\n")[:-1])
    write_lines(aligned((line.split("\t") for line in lines), underline=True))
