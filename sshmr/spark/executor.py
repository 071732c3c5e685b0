"""The body of each Spark task: put the input on disk, run the worker on it, hand on its output.

Data moves as items of (partition, chunk). A task that fails for good does not raise, or Spark
would repeat it and bury the reason in a Java stack. It reports, and sends ABANDONED in place of
its output, so that no later task runs on part of its input.
"""

from __future__ import annotations

import os
import socket
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from sshmr.spark.sidecar import Kit, Sidecar, start_sidecar
from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import InputFile, archives, limits
from sshmr.worker.inputs.identity import Identities
from sshmr.worker.runtime.calls import Request, outcome_of
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.shuffle.outputs import Piece, read_index
from sshmr.worker.shuffle.runs import Run
from sshmr.worker.shuffle.shards import ShardStore
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.program import Partitioning
from sshmr.worker.task.tasks import AttemptSpec, run_map, run_reduce, sample_order

CHUNK_BYTES = 64 << 10  # partitionBy holds up to a thousand at a time
# The result is dealt out in stripes, since the driver can fetch no less than a whole partition.
STRIPE_BYTES = 4 << 20
RESULT_PARTITIONS = 8192
ABANDONED = None

Item = tuple[int, Any]
Reporter = Callable[[Json], None]


class Order(NamedTuple):
    task: str
    stage: int
    partition: int
    partitioning: Partitioning | None
    fanout: int  # the partitions that it writes to; 0 for a part of the result
    ranges: int = 0
    readings: tuple[TaskSplit, ...] = ()
    delivery: str = "path"  # or what Spark hands over: "files", or "lines" of one file


class RunChunk(NamedTuple):
    task: str
    version: str
    run: Run  # as the sender stored it
    offset: int
    data: bytes


class PartChunk(NamedTuple):
    task: str
    offset: int
    data: bytes


def result_partition(task: str, offset: int) -> int:
    return (zlib.crc32(task.encode()) + offset // STRIPE_BYTES) % RESULT_PARTITIONS


def load_job(kit: Kit) -> Json:
    with start_sidecar(kit) as sidecar:
        return sidecar.prepare()


def sample(kit: Kit, order: Order, delivered: Iterable[Any]) -> list[tuple[bytes, float]]:
    """A sample affects balance alone. Where it fails, the maps say why."""
    with start_sidecar(kit) as sidecar:
        try:
            readings = _stage_input(sidecar, order, delivered)
        except BadInput:
            return []
        sidecar.prepare()
        reply = sidecar.call(Request(sample_order, "sample", readings))
        return list(reply.get("result", ()))


def run_task(kit: Kit, order: Order, delivered: Iterable[Any], report: Reporter) -> Iterator[Item]:
    with start_sidecar(kit) as sidecar:
        work = _receive(sidecar, order, delivered)
        for tried in range(kit.retries + 1):
            if work is None:
                break
            attempt, began = f"{order.task}-{os.urandom(4).hex()}", time.time()
            reply = work(attempt)
            failure = reply.get("problem", {})
            if failure.get("kind") in ("damaged", "disk-full"):
                raise RuntimeError(failure["message"])  # Spark may find a better executor
            retry = failure.get("kind") == "error" and tried < kit.retries
            notes = {"id": attempt, "task": order.task, "start": began, "end": time.time()}
            report({**reply, **notes, "executor": socket.gethostname(), "retry": retry})
            if not failure:
                yield from _output(sidecar, order, attempt, reply["result"]["produced"][2])
                return
            if not retry:
                break
    yield from ((partition, ABANDONED) for partition in range(order.fanout))


def _receive(
    sidecar: Sidecar, order: Order, delivered: Iterable[Any]
) -> Callable[[str], Json] | None:
    """Stores the task's input. Returns what runs an attempt, unless an earlier task has failed."""
    pieces: list[tuple[str, str]] | None = []
    readings: list[TaskSplit] = []
    try:
        if order.stage:
            pieces = _spool(sidecar, order.partition, delivered)
        else:
            readings = _stage_input(sidecar, order, delivered)
    except BadInput as error:
        outcome = outcome_of(error, sidecar.workspace.work_dir)
        return lambda _: dict(outcome)
    if pieces is None:
        return None

    def work(name: str) -> Json:
        if "problem" in (prepared := sidecar.prepare()):
            return prepared
        attempt: AttemptSpec = {
            "id": name,
            "task": order.task,
            "index": order.partition,
            "partitioning": order.partitioning,
            "settings": None,
            "return_small": False,
        }
        if not order.stage:
            return sidecar.call(Request(run_map, attempt, readings))
        partitions = [order.partition]
        return sidecar.call(
            Request(run_reduce, attempt, order.stage, "in", partitions, pieces, order.ranges)
        )

    return work


def _stage_input(sidecar: Sidecar, order: Order, delivered: Iterable[Any]) -> list[TaskSplit]:
    if order.delivery == "path":
        return [_with_file(r, _own_view(r["split"]["file"]), None) for r in order.readings]
    if order.delivery == "lines":
        [reading] = order.readings
        with open(sidecar.workspace.path("uploads/lines"), "xb") as copy:
            copy.writelines(_exact_line(line, reading["split"]["file"]) for _, line in delivered)
        return [{**reading, "copy": "uploads/lines"}]
    staged = {}
    wanted = {reading["split"]["file"]["path"]: reading for reading in order.readings}
    for url, reading in wanted.items():
        if not reading["split"]["file"]["size"]:  # Spark was not asked for it
            staged[url] = _store_file(sidecar, reading, b"")
    for url, content in delivered:
        if url in wanted and len(content) == wanted[url]["split"]["file"]["size"]:
            staged[url] = _store_file(sidecar, wanted[url], content)
    if missing := wanted.keys() - staged.keys():
        raise BadInput(
            "the input changed after the job was planned",
            input=min(missing),
            next="run the job again",
        )
    return [staged[url] for url in wanted]


def _with_file(reading: TaskSplit, file: InputFile, copy: str | None) -> TaskSplit:
    return {**reading, "split": {**reading["split"], "file": file}, "copy": copy}


def _own_view(file: InputFile) -> InputFile:
    """Another machine may hold a copy. The reader still checks its ends against the plan."""
    try:
        status = os.stat(file["path"])
    except OSError:
        return file  # the reader says why
    planned, here = file["identity"], Identities().of(os.path.realpath(file["path"]), status)
    same_disk = planned.rpartition(":")[0] == here.rpartition(":")[0]
    if same_disk or planned.startswith("network:") or status.st_size != file["size"]:
        return file
    return {**file, "inode": status.st_ino, "mtime_ns": status.st_mtime_ns}


def _store_file(sidecar: Sidecar, reading: TaskSplit, content: bytes) -> TaskSplit:
    file = reading["split"]["file"]
    with open(sidecar.workspace.path(copy := f"uploads/{reading['file']}"), "wb") as stored:
        stored.write(content)
    packing = archives.recognise(content[: limits.HEAD_BYTES], file["path"])
    return _with_file(reading, {**file, "compression": packing, "compressed": bool(packing)}, copy)


def _exact_line(line: str, file: InputFile) -> bytes:
    if "\ufffd" in line:  # what Spark puts in place of bytes that are not UTF-8
        raise BadInput(
            "Spark cannot split this file without altering it: it is not clean UTF-8",
            input=file["path"],
            next="set --memory to four times its size, so that it is fetched whole",
        )
    return line.encode() + b"\n"


def _spool(sidecar: Sidecar, partition: int, items: Iterable[Item]) -> list[tuple[str, str]] | None:
    """Chunks may come in any order. The reduce checks each run against its digest."""
    shard = ShardStore(sidecar.workspace, "in")
    pieces: dict[tuple[str, str], dict[int, Run]] = defaultdict(dict)
    end = 0
    with open(shard.path("spool"), "xb") as spool:
        for _, chunk in items:
            if chunk is ABANDONED:
                return None
            runs = pieces[chunk.task, chunk.version]
            if chunk.run.offset not in runs:
                runs[chunk.run.offset] = chunk.run._replace(path=spool.name, offset=end)
                end += chunk.run.size
            spool.seek(runs[chunk.run.offset].offset + chunk.offset)
            spool.write(chunk.data)
    shard.register(
        Piece(*name, partition, [runs[offset] for offset in sorted(runs)])
        for name, runs in pieces.items()
    )
    return list(pieces)


def _output(sidecar: Sidecar, order: Order, attempt: str, version: str) -> Iterator[Item]:
    path = sidecar.workspace.path("out", attempt)
    with open(path, "rb") as output:

        def chunks(start: int, size: int) -> Iterator[tuple[int, bytes]]:
            output.seek(start)
            for offset in range(0, size, CHUNK_BYTES):
                yield offset, output.read(min(CHUNK_BYTES, size - offset))

        if not order.fanout:
            for offset, data in chunks(0, os.path.getsize(path)):
                yield result_partition(order.task, offset), PartChunk(order.task, offset, data)
            return
        for partition, runs in read_index(path).items():
            for run in runs:
                for offset, data in chunks(run.offset, run.size):
                    yield partition, RunChunk(order.task, version, run, offset, data)
