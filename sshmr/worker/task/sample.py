"""`--sample`: the job's own stages on a few records, with a look at what passes between them."""

from __future__ import annotations

import os
import reprlib
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Iterable, Iterator, Sequence, TypedDict

from sshmr.worker.errors import Failure
from sshmr.worker.inputs import format_for
from sshmr.worker.operators.groups import join_groups
from sshmr.worker.operators.records import CurrentKey, Pair, Records, Text, decode
from sshmr.worker.operators.reductions import Operator, Reduction, Top
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.debugger import borrow_terminal
from sshmr.worker.shuffle.pieces import OutputWriter
from sshmr.worker.shuffle.runs import Run, split_lines
from sshmr.worker.shuffle.sorting import merge_runs
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.pipeline import Stage, load_stages, map_input
from sshmr.worker.task.steps import BUFFER_SHARE, MERGE_SHARE_BESIDE_BUFFER, blaming, render
from sshmr.worker.task.task_input import TaskInput

SHOWN_RECORDS = 10
SHOWN_VALUES = 6
SHOWN_CHARACTERS = 400

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = SHOWN_CHARACTERS
_brief.maxtuple = _brief.maxlist = _brief.maxdict = 20


class ViewReport(TypedDict):
    """The records at one point of the job: how many there are, and the first few as text."""

    name: str
    detail: str
    records: int
    shown: list[str]
    tabbed: int | None  # lines with a tab, where a command printed them
    finished: bool


class SampleReport(TypedDict):
    views: list[ViewReport]
    runs: list[tuple[int, int, int, int, str]]  # each one less its path
    failure: tuple[str, dict[str, str]] | None  # a message and its details


def _new_view(result: SampleReport, name: str, detail: str = "") -> ViewReport:
    view = ViewReport(name=name, detail=detail, records=0, shown=[], tabbed=None, finished=False)
    result["views"].append(view)
    return view


def _show(view: ViewReport, text: str) -> None:
    view["records"] += 1
    if len(view["shown"]) < SHOWN_RECORDS:
        view["shown"].append(text[:SHOWN_CHARACTERS])


def _watched(view: ViewReport, records: Records) -> Records:
    """Returns the same records, which enter the view as they are read."""
    if isinstance(records, Text):
        return records._replace(blocks=_watched_lines(view, records.blocks))
    return records._replace(pairs=_watched_pairs(view, records.pairs))


def _watched_lines(view: ViewReport, blocks: Iterable[bytes]) -> Iterator[bytes]:
    view["finished"] = False
    for block in blocks:
        for line in split_lines(block):
            _show(view, decode(line[:-1][: 4 * SHOWN_CHARACTERS]))
            if view["tabbed"] is not None:
                view["tabbed"] += b"\t" in line
        yield block
    view["finished"] = True


def _watched_pairs(view: ViewReport, pairs: Iterator[Pair]) -> Iterator[Pair]:
    view["finished"] = False
    for pair in pairs:  # described at once, since a mapper may reuse what it has yielded
        _show(view, _brief.repr(pair) if view["records"] < SHOWN_RECORDS else "")
        yield pair
    view["finished"] = True


@contextmanager
def _rehearsing(context: Context, name: str, mapping: bool) -> Iterator[SampleReport]:
    """Gives the result to fill in. What was seen before a failure explains it, and so is kept."""
    result: SampleReport = {"views": [], "runs": [], "failure": None}
    borrow_terminal(context)
    with task_folder(context, name, is_map=mapping):
        try:
            yield result
        except Failure as failure:
            result["failure"] = failure.message, failure.details
        else:
            for view in result["views"]:  # even those that had no reader, or were read in part
                view["finished"] = True


def map_sample(
    context: Context, name: str, task_splits: list[TaskSplit], limit: int
) -> SampleReport:
    """Maps the first `limit` records. Their run is left in the outbox, under `name`."""
    with _rehearsing(context, name, mapping=True) as result:
        read = _new_view(result, "read")
        stage = load_stages(context)[0]
        mapped = _mapper_views(result, stage)
        first = stage._replace(mappers=stage.mappers[:1])
        with _sink(context, stage, context.workspace.path("outbox", name), result) as write:
            for task_split in task_splits:
                if (left := limit - read["records"]) <= 0:
                    break
                _read(context, stage, TaskInput(context, [task_split], left), read)
                with blaming(stage, task_input := TaskInput(context, [task_split], left)):
                    records = map_input(context, first, task_input)
                    records = _watched(mapped[0], records) if mapped else records
                    write(_map(stage.mappers[1:], mapped[1:], records))
    return result


def reduce_sample(context: Context, name: str, runs: list[list[Any]]) -> SampleReport:
    """Takes all the hosts' runs through the rest of the job."""
    with _rehearsing(context, name, mapping=False) as result:
        pending = [Run(context.workspace.path(path), *rest) for path, *rest in runs]
        for number, stage in enumerate(load_stages(context)[1:]):
            assert stage.reads
            path = os.path.join(context.scratch, f"stage-{number}")
            with blaming(stage):
                records = _reduce(stage.reads, pending, result)
                mapped = _mapper_views(result, stage)
                with _sink(context, stage, path, result) as write:
                    write(_map(stage.mappers, mapped, records))
            pending, result["runs"] = [Run(path, *run) for run in result["runs"]], []
    return result


def _read(context: Context, stage: Stage, task_input: TaskInput, view: ViewReport) -> None:
    with blaming(stage, task_input):
        records = task_input.records(for_function=any(m.yields_pairs for m in stage.mappers[:1]))
        view["finished"] = False
        if not isinstance(records, Text):
            for _, record in records.pairs:
                _show(view, _brief.repr(record))
        elif format_for(context.job["input_format"]).whole_file:
            _show(view, decode(next(records.blocks, b"")[: 4 * SHOWN_CHARACTERS]))
        else:
            deque(_watched_lines(view, records.blocks), maxlen=0)
        view["finished"] = True


def _mapper_views(result: SampleReport, stage: Stage) -> list[ViewReport]:
    views = [_new_view(result, "mapped") for _ in stage.mappers]
    keyed = stage.writes and not isinstance(stage.writes, Top)
    if views and keyed and not stage.mappers[-1].yields_pairs:
        views[-1]["tabbed"] = 0
    return views


def _map(mappers: Sequence[Operator], views: list[ViewReport], records: Records) -> Records:
    for mapper, view in zip(mappers, views):
        records = _watched(view, mapper.map(records))
    return records


@contextmanager
def _sink(context: Context, stage: Stage, path: str, result: SampleReport) -> Iterator[Any]:
    """Gives a function that takes records: into the stage's shuffle, or as the job's output."""
    if stage.writes is None:
        view, form = _new_view(result, "output"), context.job["output_format"]
        yield lambda records: deque(_watched_lines(view, render(records, form)), maxlen=0)
        return
    writer = OutputWriter(path)
    share = BUFFER_SHARE - MERGE_SHARE_BESIDE_BUFFER
    yield partial(stage.writes.write, spill=writer.spill, budget=context.job["memory"] * share)
    writer.finish()
    result["runs"] = [run[1:] for run in writer.runs[0]]


def _reduce(reduction: Reduction, runs: list[Run], result: SampleReport) -> Records:
    context = reduction.context
    merged = partial(merge_runs, context, runs, context.job["memory"] * MERGE_SHARE_BESIDE_BUFFER)
    if isinstance(reduction, Top):
        return reduction.read(merged())
    combined = reduction.step.combiner or reduction.step.aggregate
    grouped = _new_view(result, "grouped", "after combining" if combined else "")
    for key, values in join_groups(context, reduction.grouped(merged()), CurrentKey()):
        listed = list(map(_brief.repr, islice(values, SHOWN_VALUES)))
        if rest := sum(1 for _ in values):
            listed.append(f"and {rest:,} more")
        _show(grouped, f"{_brief.repr(key)}: [{', '.join(listed)}]")
    grouped["finished"] = True
    return _watched(_new_view(result, "reduced"), reduction.read(merged()))
