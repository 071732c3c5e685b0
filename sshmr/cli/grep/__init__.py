"""`sshmr grep`."""

import os
import re
from functools import partial
from typing import Any

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.grep.printer import ERROR, Printer, Sorter, conclude, say_unfinished
from sshmr.cli.options import WHERE, host_options, job_options, option, paths
from sshmr.coordinator.commands.grep import GrepJob, Receipt
from sshmr.coordinator.lifecycle import run_job
from sshmr.errors import SshmrError, UsageError
from sshmr.inventory import choose_cluster
from sshmr.job.options import make_job
from sshmr.worker.grep.search import GrepSpec

EXAMPLES = """
    # One request's way through twenty servers, archives included
    sshmr grep -H 'web[01-20]' --since 15m --sort time req-7f3a \\
        '/var/log/app/*.log*'

    # Errors as they happen
    sshmr grep -H 'web[01-20]' --follow ERROR '/var/log/app/*.log'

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
_JOB_OPTIONS = ("source", "since", "until", "modified_since", "record_start")
_SYNTAXES = {"-E": "extended", "-F": "fixed", "-P": "perl"}
_REPORTS = {"-q": "any", "-l": "any", "--count": "count", "-o": "parts", "--sort": "timeline"}
_CLASHES = {
    "-E": "-F -P",
    "-F": "-P",
    "--follow": "--sort --until --record-start --count -l -q",
    "--sort": "context -o --count -l",
    "--limit": "--count -l",
    "-o": "context",
}

_pattern = partial(option, "The pattern", is_flag=True)
_output = partial(option, "Output", is_flag=True)
_lines = partial(option, "Output", metavar="N", type=click.IntRange(0))


@click.command(cls=Subcommand, epilog=EXAMPLES, no_args_is_help=True)
@click.argument("words", metavar="PATTERN [GLOB...]", nargs=-1, shell_complete=paths)
@host_options
@option(
    WHERE,
    "--host-timeout",
    metavar="S",
    type=click.FloatRange(0),
    default=HOST_TIMEOUT_SECONDS,
    help=f"How long to wait for a host. Default: {HOST_TIMEOUT_SECONDS}.",
)
@option("The pattern", "-e", "--regexp", metavar="PATTERN", multiple=True, help="One of several.")
@_pattern("-i", "--ignore-case", help="Upper and lower case are the same.")
@_pattern("-E", "--extended-regexp", help="It is an extended regular expression.")
@_pattern("-F", "--fixed-strings", help="It is plain text.")
@_pattern("-P", "--perl-regexp", help="It is Perl's, for the hosts' GNU grep.")
@_pattern("-w", "--word-regexp", help="It must match whole words.")
@_pattern("-v", "--invert-match", help="Prints what does not match.")
@job_options(_JOB_OPTIONS)
@_output("--follow", help="Goes on to print new matches, from the files' ends or --since.")
@option("Output", "--sort", type=click.Choice(["time"]), help="One timeline of whole records.")
@_output("-o", "--only-matching", help="Prints only the parts that match.")
@_output("-l", "--files-with-matches", help="Prints host:file for each file with a match.")
@_output("--count", help="Prints host:file:N.")
@_output("-q", "--quiet", help="Prints nothing, and stops at the first match.")
@_lines("-A", "--after-context", help="Also prints N lines after each match.")
@_lines("-B", "--before-context", help="Also prints N lines before each match.")
@_lines("-C", "--context", help="Also prints N lines on both sides.")
@_lines("--limit", type=click.IntRange(1), help="Stops every host after N matches in all.")
def grep(words: tuple[str, ...], regexp: tuple[str, ...], **options: Any) -> int:
    """Search the hosts' files, and print host:file:line:text."""
    if not (regexp or words):
        raise UsageError("there is no pattern", next="write sshmr grep PATTERN 'GLOB'")
    text, globs = ("\n".join(regexp), words) if regexp else (words[0], words[1:])
    call = click.get_current_context()  # which has the options' spellings, the shortest first
    flags = {one.opts[0] for one in call.command.params if call.params.get(str(one.name))}
    after, before, context = options["after_context"], options["before_context"], options["context"]
    if has_context := {after, before, context} != {None}:
        flags.add("context")
    for flag in filter(flags.__contains__, _CLASHES):
        for other in flags.intersection(_CLASHES[flag].split()):
            raise UsageError(f"{flag} and {other} exclude each other")
    if flags.isdisjoint(("-F", "-P")):
        refuse_perlisms(text, "-E" in flags)
    style = next((flag for flag in _REPORTS if flag in flags), "lines")
    after = (context or 0) if after is None else after
    limit = options["limit"]
    printer = Sorter(limit) if style == "--sort" else Printer(limit, after, has_context, style)
    query: GrepSpec = {
        "pattern": {
            "text": os.fsencode(text),
            "syntax": next((_SYNTAXES[flag] for flag in flags & _SYNTAXES.keys()), "basic"),
            "ignore_case": "-i" in flags,
            "whole_words": "-w" in flags,
        },
        "invert": "-v" in flags,
        "before": (context or 0) if before is None else before,
        "after": after,
        "highlight": printer.coloured,
        "report": _REPORTS.get(style, "lines"),
    }
    wanted = {name: options[name] for name in ("host_timeout", *_JOB_OPTIONS)}
    wanted |= {"input": globs, "format": "raw", "program": "grep", "allow_partial": True}
    if "--follow" in flags:
        wanted |= {"program": "follow", "task_timeout": 0, "slots": len(options["source"]) + 1}
    receipt = Receipt()
    try:
        where = choose_cluster(options["cluster"], options["hosts"])
        job = make_job(**wanted)
        if not (job.names_input or any(host.inputs for host in where.hosts)):
            advice = "name the hosts' files after the pattern, in quotes, or use --source"
            raise UsageError("there is nothing to search", next=advice)
        if job.program == "follow":
            from sshmr.coordinator.commands.follow import FollowJob

            run_job(where, job, lambda fleet: FollowJob(fleet, query, printer, receipt))
        else:
            run_job(where, job, lambda fleet: GrepJob(fleet, query, printer, receipt))
        if isinstance(printer, Sorter):
            receipt.stopped |= not printer.print()
        return conclude(receipt, printer.matches, len(where.hosts), style)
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
                next=f"write {_INSTEAD.get(wrong[0], 'a POSIX pattern, or use -F')}, or add -P",
            )
