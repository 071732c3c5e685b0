"""The `sshmr` command. Results go to stdout and everything else to stderr."""

from __future__ import annotations

import sys

import click

from sshmr.cli.records import clean, jobs, logs, resume
from sshmr.cli.run import run
from sshmr.cli.terminal import say
from sshmr.errors import Interrupted, SshmrError

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sshmr", prog_name="sshmr")
def sshmr() -> None:
    """MapReduce on any machines you can ssh into, with nothing to install on them."""


for command in (run, resume, jobs, logs, clean):
    sshmr.add_command(command)


def main() -> None:
    try:
        status = sshmr.main(prog_name="sshmr", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except SshmrError as error:
        say(f"error: {error}")
        status = error.exit_status
    except click.Abort as abort:
        cause = abort.__cause__
        job_id = cause.job_id if isinstance(cause, Interrupted) else None
        say(f"interrupted; to continue: sshmr resume {job_id}" if job_id else "interrupted")
        status = INTERRUPTED
    sys.exit(status)
