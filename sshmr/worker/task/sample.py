"""`--sample`: the job's own stages on a few records, with a look at what passes between them."""

from __future__ import annotations

import os
import reprlib
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Iterable, Iterator, Sequence, TypedDict, cast

from sshmr.worker.errors import Failure
from sshmr.worker.inputs import format_for
from sshmr.worker.operators.groups import join_groups
from sshmr.worker.operators.records import CurrentKey, Pair, Records, Text, decode
from sshmr.worker.operators.reductions import Operator, Reduction
from sshmr.worker.operators.top import Top
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.debugger import borrow_terminal
from sshmr.worker.shuffle.merging import merge_runs
from sshmr.worker.shuffle.outputs import OutputWriter
from sshmr.worker.shuffle.partitioning import Partitioner
from sshmr.worker.shuffle.runs import Run, split_lines
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.parts import render
from sshmr.worker.task.pipeline import Stage, load_stages, map_input
from sshmr.worker.task.steps import BUFFER_SHARE, MERGE_SHARE_BESIDE_BUFFER, blaming
from sshmr.worker.task.task_input import TaskInput

SHOWN_RECORDS = 10
SHOWN_VALUES = 6
SHOWN_CHARACTERS = 400

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = SHOWN_CHARACTERS
_brief.maxtuple = _brief.maxlist = _brief.maxdict = 20


class ViewReport(TypedDict):
    name: str
    detail: str
    records: int
    shown: list[str]
    tabbed: int | None
    finished: bool


class SampleReport(TypedDict):
    views: list[ViewReport]
    runs: list[tuple[int, int, int, int, str]]  # each one less its path
    failure: tuple[str, dict[str, str]] | None  # a message and its details


class View:
    """The records at one point of the job: how many there are, and the first few as text."""

    def __init__(self, name: str, detail: str = "") -> None:
        self.name, self.detail = name, detail
        self.records = 0
        self.shown: list[str] = []
        self.tabbed: int | None = None  # lines with a tab, where a command printed them
        self.finished = False

    def watch(self, records: Records) -> Records:
        if isinstance(records, Text):
            return records._replace(blocks=self.lines(records.blocks))
        return records._replace(pairs=self._pairs(records.pairs))

    def lines(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        self.finished = False
        for block in blocks:
            for line in split_lines(block):
                self.add(decode(line[:-1][: 4 * SHOWN_CHARACTERS]))
                if self.tabbed is not None:
                    self.tabbed += b"\t" in line
            yield block
        self.finished = True

    def add(self, text: str) -> None:
        self.records += 1
        if len(self.shown) < SHOWN_RECORDS:
            self.shown.append(text[:SHOWN_CHARACTERS])

    def _pairs(self, pairs: Iterator[Pair]) -> Iterator[Pair]:
        self.finished = False
        for pair in pairs:  # described at once, since a mapper may reuse what it has yielded
            self.add(_brief.repr(pair) if len(self.shown) < SHOWN_RECORDS else "")
            yield pair
        self.finished = True


@contextmanager
def _viewing(
    context: Context, name: str, views: list[View], mapping: bool
) -> Iterator[SampleReport]:
    """Fills in the result. What was seen before a failure helps to explain it, so it is kept."""
    result: SampleReport = {"views": [], "runs": [], "failure": None}
    borrow_terminal(context)
    with task_folder(context, name, {"task_ismap": str(mapping).lower(), "task_partition": 0}):
        try:
            yield result
        except Failure as failure:
            result["failure"] = failure.message, failure.details
        else:
            for view in views:  # even those whose records had no reader, or were read in part
                view.finished = True
    result["views"] = [cast(ViewReport, vars(view)) for view in views]


def map_sample(
    context: Context, name: str, task_splits: list[TaskSplit], limit: int
) -> SampleReport:
    """Maps the first `limit` records. Their run is left in the outbox, under `name`."""
    views = [read := View("read")]
    with _viewing(context, name, views, mapping=True) as result:
        stage = load_stages(context)[0]
        views += (mapped := _mapper_views(stage))
        first = stage._replace(mappers=stage.mappers[:1])
        with _sink(context, stage, context.workspace.path("outbox", name), views, result) as write:
            for task_split in task_splits:
                if (left := limit - read.records) <= 0:
                    break
                _read(context, stage, TaskInput(context, [task_split], left), read)
                with blaming(stage, task_input := TaskInput(context, [task_split], left)):
                    records = map_input(context, first, task_input)
                    records = mapped[0].watch(records) if mapped else records
                    write(_map(stage.mappers[1:], mapped[1:], records))
    return result


def reduce_sample(context: Context, name: str, runs: list[list[Any]]) -> SampleReport:
    """Takes all the hosts' runs through the rest of the job."""
    views: list[View] = []
    with _viewing(context, name, views, mapping=False) as result:
        pending = [Run(context.workspace.path(path), *rest) for path, *rest in runs]
        for number, stage in enumerate(load_stages(context)[1:]):
            assert stage.reads
            path = os.path.join(context.scratch, f"stage-{number}")
            with blaming(stage):
                records = _reduce(context, stage.reads, pending, views)
                views += (mapped := _mapper_views(stage))
                with _sink(context, stage, path, views, result) as write:
                    write(_map(stage.mappers, mapped, records))
            pending, result["runs"] = [Run(path, *run) for run in result["runs"]], []
    return result


def _read(context: Context, stage: Stage, task_input: TaskInput, view: View) -> None:
    with blaming(stage, task_input):
        records = task_input.records(for_function=any(m.yields_pairs for m in stage.mappers[:1]))
        view.finished = False
        if not isinstance(records, Text):
            for _, record in records.pairs:
                view.add(_brief.repr(record))
        elif format_for(context.job["input_format"]).whole_file:
            view.add(decode(next(records.blocks, b"")[: 4 * SHOWN_CHARACTERS]))
        else:
            deque(view.lines(records.blocks), maxlen=0)
        view.finished = True


def _mapper_views(stage: Stage) -> list[View]:
    views = [View("mapped") for _ in stage.mappers]
    keyed = stage.writes and not isinstance(stage.writes, Top)
    if views and keyed and not stage.mappers[-1].yields_pairs:
        views[-1].tabbed = 0
    return views


def _map(mappers: Sequence[Operator], views: list[View], records: Records) -> Records:
    for mapper, view in zip(mappers, views):
        records = view.watch(mapper.map(records))
    return records


@contextmanager
def _sink(
    context: Context, stage: Stage, path: str, views: list[View], result: SampleReport
) -> Iterator[Any]:
    """Gives a function that takes records: into the stage's shuffle, or as the job's output."""
    if stage.writes is None:
        views.append(output := View("output"))
        output_format = context.job["output_format"]
        yield lambda records: deque(output.lines(render(records, output_format)), maxlen=0)
        return
    writer = OutputWriter(path)
    spill = partial(writer.spill, Partitioner(1))
    share = BUFFER_SHARE - MERGE_SHARE_BESIDE_BUFFER
    yield partial(stage.writes.write, spill=spill, budget=context.job["memory"] * share)
    writer.finish()
    result["runs"] = [run[1:] for run in writer.runs[0]]


def _reduce(context: Context, reduction: Reduction, runs: list[Run], views: list[View]) -> Records:
    merged = partial(merge_runs, context, runs, context.job["memory"] * MERGE_SHARE_BESIDE_BUFFER)
    if isinstance(reduction, Top):
        return reduction.read(merged())
    combined = reduction.step.combiner or reduction.step.aggregate
    views.append(grouped := View("grouped", "after combining" if combined else ""))
    for key, values in join_groups(context, reduction.grouped(merged()), CurrentKey()):
        listed = list(map(_brief.repr, islice(values, SHOWN_VALUES)))
        if rest := sum(1 for _ in values):
            listed.append(f"and {rest:,} more")
        grouped.add(f"{_brief.repr(key)}: [{', '.join(listed)}]")
    grouped.finished = True
    views.append(reduced := View("reduced"))
    return reduced.watch(reduction.read(merged()))
