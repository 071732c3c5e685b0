"""The program of a job that is made of steps: mappers, combiners, reducers and aggregates."""

from __future__ import annotations

import hashlib
import os
import sys
import zlib
from bisect import bisect_right
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, count
from typing import Any, Iterator, Sequence

from sshmr.worker.codec.columns import encode_values
from sshmr.worker.errors import BadInput, Damaged, Failure
from sshmr.worker.operators.batches import ordered_batches
from sshmr.worker.operators.records import Pairs, Records, Text, as_pairs
from sshmr.worker.operators.reductions import Reduction
from sshmr.worker.operators.rendering import json_lines, tsv_lines
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.pieces import OutputWriter
from sshmr.worker.shuffle.runs import Run, count_lines, read_batches, split_lines
from sshmr.worker.shuffle.sorting import choose_boundaries, cut_batches, merge_runs
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.pipeline import Stage, apply_mappers, load_stages, map_input
from sshmr.worker.task.program import DEFAULT_WAVES, Destination, JobShape, Program, ShuffleShape
from sshmr.worker.task.report import Report
from sshmr.worker.task.task_input import TaskInput
from sshmr.worker.tracebacks import user_failure

# Shares of --memory. The rest is for blocks in passing and for the allocator's slack.
BUFFER_SHARE = 0.7
MERGE_SHARE_BESIDE_BUFFER = 0.25
SAMPLED_RECORDS_PER_SPLIT = 2000
SAMPLED_KEYS = 4000
_GZIP = 16 + zlib.MAX_WBITS  # zlib's gzip header holds no time, so equal parts have equal digests


class StepsProgram(Program):
    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings)
        self._stages = load_stages(context)

    def shape(self) -> JobShape:
        first, waves = self._stages[0], DEFAULT_WAVES
        if first.writes and (first.writes.combiner or first.writes.step.aggregate):
            waves = 2 if first.mappers else 1  # with no mapper, equal bytes take equal time
        shuffles = list(map(_shuffle_shape, self._stages[1:]))
        by_command = not all(mapper.yields_pairs for mapper in first.mappers)
        return JobShape(shuffles=shuffles, maps_by_command=by_command, waves=waves)

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        stage, task_input = self._stages[0], TaskInput(self.context, splits)
        if self.context.job["cache_key"] and self.context.job["script"]:
            from sshmr.worker.unpickling import reseed

            # A cached task of an earlier run may have had this task's number.
            reseed(ascii([task_split["split"] for task_split in splits]))
        with blaming(stage, task_input):
            records = map_input(self.context, stage, task_input)
            report = self._write(stage, records, output, BUFFER_SHARE)
        report["read"], report["read_notes"] = task_input.receipts, task_input.notes
        return report

    def reduce(
        self, stage: int, partitions: list[int], runs: Sequence[Run], output: Destination
    ) -> Report:
        context, work = self.context, self._stages[stage]
        assert work.reads
        share = MERGE_SHARE_BESIDE_BUFFER if work.writes else BUFFER_SHARE
        with blaming(work):
            batches = merge_runs(context, runs, context.job["memory"] * share)
            records = apply_mappers(work.mappers, work.reads.read(batches))
            report = self._write(work, records, output, BUFFER_SHARE - share)
            deque(batches, maxlen=0)  # a run's digest is checked at its end
        if context.merged != sum(run.records for run in runs):
            # A reducer with a broad `except` can swallow the error that ended the merge.
            raise Damaged("a partition could not be read to its end")
        return report

    def _write(self, stage: Stage, records: Records, output: Destination, share: float) -> Report:
        context, (path, partitioning) = self.context, output
        if stage.writes is None or partitioning is None:
            hashed = stage.reads is not None and not stage.reads.step.total_order
            return _write_part(context, records, path, interleaved=hashed)
        limits = partitioning["boundaries"]
        boundaries = None if limits is None else list(map(bytes.fromhex, limits))
        partitioner = partial(stage.writes.deal, partitioning["partitions"], boundaries)
        writer = OutputWriter(path, partitioner)
        stage.writes.write(records, writer.spill, context.job["memory"] * share)
        heavy = dict(stage.writes.heavy.most_common(5))
        return {"produced": writer.finish(), "emitted": stage.writes.emitted, "heavy": heavy}

    def cut_into_ranges(self, stage: int, runs: Sequence[Run], ranges: int, path: str) -> Report:
        """Cuts each run into consecutive slices. They are sorted already, so nothing is merged."""
        reduction = self._stages[stage].reads
        assert reduction
        boundaries = choose_boundaries(_sample_keys(reduction, runs), ranges)
        writer = OutputWriter(path)
        for run in runs:
            batches = self.context.stepping(read_batches(run))
            for partition, some in cut_batches(batches, boundaries):
                writer.add_run(partition, some)
        return {"produced": writer.finish()}


def sample_order(context: Context, name: str, splits: list[TaskSplit]) -> list[tuple[bytes, float]]:
    """Maps a little of the input, and returns weighted keys from which to cut key ranges."""
    with task_folder(context, name):
        stage = load_stages(context)[0]
        assert stage.writes
        writer = OutputWriter(os.path.join(context.scratch, "sample"))
        with blaming(stage, task_input := TaskInput(context, splits, SAMPLED_RECORDS_PER_SPLIT)):
            records = map_input(context, stage, task_input)
            stage.writes.write(records, writer.spill, context.job["memory"] * BUFFER_SHARE)
        writer.finish()
        # A prefix of a boundary is one too, so long keys cost nothing.
        keys = _sample_keys(stage.writes, writer.runs[0])
        return [(key[:256], weight) for key, weight in keys]


def _library_lines(keys: Sequence[Any], values: Sequence[Any], verbatim: bool) -> bytes:
    return b"\n".join([*encode_values(list(zip(keys, values))), b""])


def render(records: Records, output_format: str, ranked: bool = False) -> Iterator[bytes]:
    """Yields blocks of output. `ranked` starts lines with key and serial number, for merging."""
    if isinstance(records, Text) and output_format == "tsv":
        yield from records.blocks
        return
    write = {"tsv": tsv_lines, "jsonl": json_lines, "pairs": _library_lines}[output_format]
    pairs, serials = as_pairs(records), count()
    for batch in ordered_batches(pairs):
        block = write(batch.keys, batch.values, pairs.verbatim)
        if ranked:
            fields = zip(batch.reduced_keys, serials, split_lines(block))
            block = b"".join(map(b"%b\t%012x\t%b".__mod__, fields))
        yield block


def _write_part(context: Context, records: Records, path: str, interleaved: bool) -> Report:
    """Writes the part. Its keys are `interleaved` with other parts' if a hash dealt them out."""
    merging = context.job["merge_parts"] and interleaved
    ranked = merging and isinstance(records, Pairs) and records.current_key is not None
    in_order = merging and isinstance(records, Text)
    written, digest, last = 0, hashlib.sha256(), b""
    rules = context.job["hadoop"]
    packer = zlib.compressobj(wbits=_GZIP) if rules and rules["gzip"] else None
    with open(path, "xb") as part:

        def store(data: bytes) -> None:
            part.write(data)
            digest.update(data)

        for block in context.stepping(render(records, context.job["output_format"], ranked)):
            store(packer.compress(block) if packer else block)
            written += count_lines(block)
            if in_order:
                lines = [last, *split_lines(block)]
                in_order, last = lines == sorted(lines), lines[-1]
        if packer:
            store(packer.flush())
        size = part.tell()
    order = "ranked" if ranked else "sorted" if in_order else None
    return {"produced": (written, size, digest.hexdigest()), "order": order}


def _shuffle_shape(stage: Stage) -> ShuffleShape:
    assert stage.reads
    step = stage.reads.step
    parts = [part for part in (stage.reads.reducer, *stage.mappers) if part]
    has_command = not all(part.yields_pairs for part in parts)
    reducer = "command" if has_command else "function" if parts else "built-in"
    return {"reducers": step.reducers, "total_order": bool(step.total_order), "reducer": reducer}


@contextmanager
def blaming(stage: Stage, task_input: TaskInput | None = None) -> Iterator[None]:
    """Turns an error of the job's code into a Failure that names the function and the record."""
    try:
        yield
        if unpickling := sys.modules.get("sshmr.worker.unpickling"):
            unpickling.check_task()  # a job of commands never imports it
    except BaseException as error:
        failure = user_failure(error, stage.roles(), "reducer" if stage.reads else "mapper")
        if isinstance(failure, Failure) and task_input and task_input.current:
            position = task_input.position(with_line=failure is not error)
            failure.details = {"input": position, **failure.details}
            if isinstance(failure, BadInput):
                failure.culprit["file"] = task_input.current["file"]
        raise failure from None


def _sample_keys(reduction: Reduction, runs: Sequence[Run]) -> Iterator[tuple[bytes, float]]:
    """Yields a cut before every nth record's key, weighted by the records that it stands for."""
    key_of = reduction.partition_key()
    stride = max(1, sum(run.records for run in runs) // SAMPLED_KEYS)
    due = stride // 2  # records until the next one to take
    for run in runs:
        for lines, counts in reduction.context.stepping(read_batches(run)):
            ends = list(accumulate(counts)) if counts else range(1, len(lines) + 1)
            for record in range(due, ends[-1], stride):
                yield key_of(lines[bisect_right(ends, record)]) + b"\t", stride
            due = (due - ends[-1]) % stride
