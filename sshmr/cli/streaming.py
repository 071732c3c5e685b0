"""`sshmr streaming`."""

import re

import click

from sshmr import errors
from sshmr.cli.conventions import Subcommand
from sshmr.cli.progress.watch import start_job
from sshmr.cli.run import mention_stdin
from sshmr.cli.terminal import say, say_interrupted
from sshmr.inventory import choose_cluster
from sshmr.streaming.translation import Arguments, translate

# Hadoop's exit statuses, where 1 is a job that failed.
BAD_INPUT, BAD_CONFIGURATION, OUTPUT_EXISTS, LAUNCH_FAILED, INTERRUPTED = 2, 3, 4, 5, 6

EXAMPLES = """
    sshmr streaming -files map.py,reduce.py -input books -output counts \\
        -mapper map.py -reducer reduce.py

    sshmr streaming -c cluster.yaml -input '/var/log/app/*.gz' -output errors \\
        -mapper 'grep ERROR' -reducer NONE \\
        -D stream.non.zero.exit.is.failure=false
"""
FLAGS = {
    "Hadoop's flags": [
        ("-input PATHS", "Files, folders or patterns. On a cluster, each host's own."),
        ("-output DIR", "A new folder on this machine."),
        ("-mapper CMD", "Runs without a shell. Default: the lines as they are."),
        ("-combiner CMD", "Reduces a map's output before the shuffle."),
        ("-reducer CMD", "A command, NONE or aggregate."),
        ("-numReduceTasks N", "Default: 1."),
        ("-file PATH, -files LIST", "Ships files to each task; PATH#NAME renames one."),
        ("-archives LIST", "Ships and unpacks zip, jar and tar files."),
        ("-cmdenv NAME=VALUE", "Sets a variable for each task."),
        ("-partitioner CLASS", "KeyFieldBasedPartitioner or HashPartitioner."),
        ("-lazyOutput", "Leaves out empty parts."),
        ("-D, -jobconf NAME=VALUE", "Sets a property, under its old or its new name."),
    ],
    "sshmr's options": [
        ("-c, --cluster FILE", "The inventory. Default: this machine's cores."),
        ("-H, --hosts LIST", "Host names and ranges, such as 'web[01-20]'."),
        ("--shared-input PATHS", "In place of -input: files that several hosts see."),
        ("--upload GLOB", "In place of -input: files on this machine, or - for stdin."),
        ("-q, --quiet", "No progress and no summary."),
        ("-v, -verbose", "A line for each task, copy and connection."),
        ("-h, -help", "Show this message and exit."),
    ],
}
_RUN_OPTIONS = {"-i": "-input", "-o": "-output"}


class StreamingSubcommand(Subcommand):
    """Hands over the words as they are, since Hadoop's flags do not follow Click's grammar."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, rows in FLAGS.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.command(cls=StreamingSubcommand, epilog=EXAMPLES)
@click.pass_context
def streaming(context: click.Context, /, words: list[str]) -> int:
    """Run a Hadoop Streaming command line."""
    try:
        arguments = Arguments(words)
        if "help" in arguments or not words:
            click.echo(context.get_help(), err=not words)
            return 0 if words else BAD_CONFIGURATION
        job, ignored = translate(arguments)
        cluster = choose_cluster(arguments.one("cluster"), arguments.one("hosts"))
        if ignored:
            say(f"ignored, with no effect on the result: {', '.join(ignored)}")
        if "quiet" not in arguments:
            mention_stdin(job, cluster)
        return start_job(job, cluster, "quiet" in arguments, "verbose" in arguments)
    except errors.SshmrError as error:
        error.exit_status = _hadoop_status(error)
        if isinstance(error, errors.UsageError) and "next" in error.details:
            error.details["next"] = re.sub(
                r"(?<= )-[io](?=,|$)", lambda flag: _RUN_OPTIONS[flag[0]], error.details["next"]
            )
        raise
    except KeyboardInterrupt as interruption:
        say_interrupted(interruption)
        return INTERRUPTED


def _hadoop_status(error: errors.SshmrError) -> int:
    if isinstance(error, errors.BadInputPath | errors.UnreadableInput):
        return BAD_INPUT
    if isinstance(error, errors.UsageError):
        return OUTPUT_EXISTS if isinstance(error, errors.OutputExists) else BAD_CONFIGURATION
    return error.exit_status if isinstance(error, errors.JobFailed) else LAUNCH_FAILED
