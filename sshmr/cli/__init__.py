"""The `sshmr` command. Results go to stdout and everything else to stderr."""

import gc
import signal
import sys
from importlib import import_module

import click

from sshmr.cli.conventions import Subcommand
from sshmr.cli.terminal import open_missing_streams, say, say_interrupted
from sshmr.errors import NEEDS_UNIX, SshmrError

INTERRUPTED = 130
# Each command's module, which is imported only when the command is used.
COMMANDS = {
    "run": "run",
    "grep": "grep",
    "sql": "sql",
    "streaming": "streaming",
    "check": "check",
    "resume": "recovery",
    "jobs": "jobs",
    "logs": "jobs",
    "rerun": "recovery",
    "report": "jobs",
    "clean": "recovery",
}
# What other tools call them, which no spelling comes close to.
SYNONYMS = {"ls": "jobs", "list": "jobs", "ps": "jobs", "status": "jobs", "help": "--help"}
EXAMPLES = """
    # Can sshmr use these hosts?
    sshmr check -H 'web[01-20]'

    # The ten busiest URLs in their logs
    sshmr run -H 'web[01-20]' -i '/var/log/nginx/access.log*' \\
        --mapper 'cut -d" " -f7' --aggregate count --top 10

    # Where did the time go?
    sshmr report -o report.html
"""


class Commands(click.Group, Subcommand):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"sshmr.cli.{COMMANDS[cmd_name]}"), cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in COMMANDS and not name.startswith("-") and not ctx.resilient_parsing:
            from difflib import get_close_matches

            guesses = [SYNONYMS[name]] if name in SYNONYMS else get_close_matches(name, COMMANDS, 1)
            if name.endswith(".py"):
                guesses = [f"run {name}"]
            advice = "".join(f" Did you mean {guess!r}?" for guess in guesses)
            ctx.fail(f"No such command {name!r}.{advice}")
        return super().resolve_command(ctx, args)


@click.group(
    cls=Commands,
    epilog=EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="sshmr", prog_name="sshmr", message="%(prog)s %(version)s")
def sshmr() -> None:
    """MapReduce on any machines you can ssh into, with nothing to install on them."""


def _usage_line(error: click.ClickException) -> str:
    text = " ".join(error.format_message().split())
    context = getattr(error, "ctx", None)
    if context and "Did you mean" not in text:
        if isinstance(error, click.NoSuchOption) and not context.parent:
            text += " A command's options come after its name."
        text = f"{text.rstrip('.')}. See {context.command_path} --help"
    return text[:1].lower() + text[1:]


def main() -> None:
    if sys.platform == "win32":
        sys.exit(f"error: {NEEDS_UNIX}")
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    open_missing_streams()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # unless nohup has asked to ignore it
            signal.signal(number, signal.default_int_handler)
    try:
        status = sshmr.main(prog_name="sshmr", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.ClickException as error:
        say(f"error: {_usage_line(error)}")
        status = error.exit_code
    except SshmrError as error:
        say(f"error: {error}")
        status = error.exit_status
    except click.Abort as abort:
        say_interrupted(abort.__cause__)
        status = INTERRUPTED
    gc.freeze()  # or Python would search them all for garbage on its way out
    sys.exit(status)
