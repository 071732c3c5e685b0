"""The `sshmr` command. Results go to stdout and everything else to stderr."""

from __future__ import annotations

import sys
from importlib import import_module

import click

from sshmr.cli.terminal import say
from sshmr.errors import Interrupted, SshmrError

INTERRUPTED = 130
# Each command's module, which is imported only when the command is used.
COMMANDS = {
    "run": "run",
    "check": "check",
    "resume": "records",
    "jobs": "records",
    "logs": "records",
    "clean": "records",
    "streaming": "streaming",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"sshmr.cli.{COMMANDS[cmd_name]}"), cmd_name)
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sshmr", prog_name="sshmr")
def sshmr() -> None:
    """MapReduce on any machines you can ssh into, with nothing to install on them."""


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
