"""`sshmr grep`."""

from __future__ import annotations

import os
import re
from functools import partial
from typing import Any

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.grep.printer import ERROR, Printer, conclude, say_unfinished
from sshmr.cli.options import WHERE, host_options, job_options, option, paths
from sshmr.coordinator.commands.grep import GrepJob, Receipt
from sshmr.coordinator.lifecycle import run_job
from sshmr.errors import SshmrError, UsageError
from sshmr.inventory import choose_cluster
from sshmr.job.options import make_job
from sshmr.worker.grep.search import GrepSpec

EXAMPLES = """
    # One request's way through twenty servers, archives included
    sshmr grep -H 'web[01-20]' req-7f3a '/var/log/app/*.log*'

    # The first twenty errors of the last hour
    sshmr grep -c cluster.yaml -H @web -i error --limit 20 \\
        --source 'journalctl -u app --since -1h'
"""
HOST_TIMEOUT_SECONDS = 15  # shorter than a job's, since somebody is waiting
_TOKEN = re.compile(r"\[\^?\]?(?:\[([:.=]).*?\1\]|[^\]])*\]|\\.|\(\?.?", re.S)
_INSTEAD = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\s": "[[:space:]]",
    r"\w": "[[:alnum:]_]",
    r"\t": "a real tab, as in $'a\\tb'",
    r"\r": "a real CR, as in $'a\\r'",
    r"\n": "a pattern for one line; --record-start joins lines",
    r"\A": "^",
    r"\z": "$",
    r"\Z": "$",
    "(?:": "(",
    "(?i": "-i",
}

_pattern = partial(option, "The pattern", is_flag=True)
_lines = partial(option, "Output", metavar="N", type=click.IntRange(0))


@click.command(cls=Subcommand, epilog=EXAMPLES, no_args_is_help=True)
@click.argument("pattern")
@click.argument("globs", metavar="[GLOB...]", nargs=-1, shell_complete=paths)
@host_options
@option(
    WHERE,
    "--host-timeout",
    metavar="S",
    type=click.FloatRange(0),
    default=HOST_TIMEOUT_SECONDS,
    help=f"How long to wait for a host. Default: {HOST_TIMEOUT_SECONDS}.",
)
@_pattern("-i", "--ignore-case", help="Upper and lower case are the same.")
@_pattern("-E", "--extended-regexp", help="It is an extended regular expression.")
@_pattern("-F", "--fixed-strings", help="It is plain text.")
@_pattern("-w", "--word-regexp", help="It must match whole words.")
@_pattern("-v", "--invert-match", help="Prints what does not match.")
@job_options(["source", "modified_since", "record_start"])
@_lines("-A", "--after-context", help="Also prints N lines after each match.")
@_lines("-B", "--before-context", help="Also prints N lines before each match.")
@_lines("-C", "--context", help="Also prints N lines on both sides.")
@_lines("--limit", type=click.IntRange(1), help="Stops every host after N matches in all.")
def grep(
    pattern: str,
    globs: tuple[str, ...],
    cluster: str | None,
    hosts: str | None,
    ignore_case: bool,
    extended_regexp: bool,
    fixed_strings: bool,
    word_regexp: bool,
    invert_match: bool,
    after_context: int | None,
    before_context: int | None,
    context: int | None,
    limit: int | None,
    **options: Any,
) -> int:
    """Search the hosts' files, and print host:file:line:text."""
    if extended_regexp and fixed_strings:
        raise UsageError("-E and -F exclude each other")
    if not fixed_strings:
        refuse_perlisms(pattern, extended_regexp)
    after = (context or 0) if after_context is None else after_context
    printer = Printer(limit, after, {after_context, before_context, context} != {None})
    query: GrepSpec = {
        "pattern": {
            "text": os.fsencode(pattern),
            "syntax": "extended" if extended_regexp else "fixed" if fixed_strings else "basic",
            "ignore_case": ignore_case,
            "whole_words": word_regexp,
        },
        "invert": invert_match,
        "before": (context or 0) if before_context is None else before_context,
        "after": after,
        "highlight": printer.coloured,
    }
    receipt = Receipt()
    try:
        where = choose_cluster(cluster, hosts)
        job = make_job(format="raw", input=globs, program="grep", allow_partial=True, **options)
        if not (job.names_input or any(host.inputs for host in where.hosts)):
            raise UsageError(
                "there is nothing to search",
                next="name the hosts' files after the pattern, in quotes, or use --source",
            )
        run_job(where, job, lambda fleet: GrepJob(fleet, query, printer, receipt))
        return conclude(receipt, printer.matches, len(where.hosts))
    except SshmrError as error:
        error.exit_status = ERROR  # since 1 means that nothing matched
        raise
    except KeyboardInterrupt:
        say_unfinished(receipt)
        raise


def refuse_perlisms(pattern: str, extended: bool) -> None:
    """Refuses the parts of Perl's patterns that grep would silently take for something else."""
    for token in (found[0] for found in _TOKEN.finditer(pattern)):
        if token.startswith("["):  # where a backslash stands for itself
            wrong = [each for each in re.findall(r"\\.", token) if each[1] in "dDnrsStwWx"]
        elif token.startswith("("):
            wrong = [token] if extended else []
        else:
            wrong = re.findall(r"\\(?![bBsSwW])[A-Za-z0]", token)
        if wrong:
            place = " within brackets" if token.startswith("[") else ""
            raise UsageError(
                f"{wrong[0]}{place} does not mean to grep what it means to Perl",
                next=f"write {_INSTEAD.get(wrong[0], 'a POSIX pattern, or use -F for plain text')}",
            )
