"""A program is what a job's tasks compute. Steps of mappers and reducers are one kind.

The scheduler runs every program alike: maps, then a chain of shuffles, and the last stage writes
the parts. What passes through a shuffle is opaque to all that ships and counts it.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple, Sequence, TypedDict

from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.runs import Run
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.report import Report

# Each kind's module, and its subclass of Program. A job imports only its own.
PROGRAMS = {
    "sql": ("sshmr.worker.sql.program", "SqlProgram"),
    "steps": ("sshmr.worker.task.steps", "StepsProgram"),
    "sweep": ("sshmr.worker.task.sweep", "SweepProgram"),
    "follow": ("sshmr.worker.grep.follow", "FollowProgram"),
    "grep": ("sshmr.worker.grep.search", "GrepProgram"),
}
DEFAULT_WAVES = 4


class ShuffleShape(TypedDict):
    reducers: int | None  # None leaves the number to the coordinator
    total_order: bool
    # What a reduce does with its partition, which says how far the scheduler may rearrange it:
    # "command" sees exactly one partition, "function" may take long over few bytes, "built-in"
    # takes time by the byte, and "opaque" does too, over pieces that are not sorted lines.
    reducer: str


class JobShape(TypedDict):
    """The job as a host loaded it. The coordinator never runs the job's code."""

    shuffles: list[ShuffleShape]
    maps_by_command: bool
    # Map tasks for each slot. More even out the finish, and fewer let a combiner do more.
    waves: int


class Partitioning(TypedDict):
    """How a task's output is partitioned."""

    partitions: int
    boundaries: list[str] | None  # of key ranges, in hex


class Destination(NamedTuple):
    """Where a task writes: pieces through an OutputWriter, or with no partitioning a part."""

    path: str
    partitioning: Partitioning | None


class Program:
    """Made anew for each task, inside the task's folder."""

    runs_an_engine = False  # as a child process

    def __init__(self, context: Context, settings: Any) -> None:
        """`settings` is what the job's planner stored in the plan, and None before there is one."""
        self.context, self.settings = context, settings

    def shape(self) -> JobShape:
        return {"shuffles": [], "maps_by_command": False, "waves": DEFAULT_WAVES}

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        raise NotImplementedError

    def cache_key(self, splits: list[TaskSplit]) -> object:
        """For --incremental: returns what in the settings decides the output of this map."""
        return self.settings

    def reduce(
        self, stage: int, partitions: list[int], runs: Sequence[Run], output: Destination
    ) -> Report:
        """Reduces the runs, of several `partitions` where the scheduler has joined small ones."""
        raise NotImplementedError

    def cut_into_ranges(self, stage: int, runs: Sequence[Run], ranges: int, path: str) -> Report:
        """Spreads one partition over several by key. Opaque pieces are never asked to."""
        raise NotImplementedError


def load_program(context: Context, settings: Any = None) -> Program:
    module, name = PROGRAMS[context.job["program"]]
    kind: type[Program] = getattr(import_module(module), name)
    return kind(context, settings)
