"""The body of each Spark task: put the input on disk, run the worker on it, hand on its output.

The worker is a process beside Spark's own Python, which other jobs go on to use, since a task
changes its folder, environment and priority.

Data moves as items of (partition, chunk). A task that fails for good does not raise, or Spark
would repeat it and bury the reason in a Java stack. It reports, and sends ABANDONED in place of
its output, so that no later task runs on part of its input.
"""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

from sshmr.worker.errors import BadInput
from sshmr.worker.host.prepare import prepare
from sshmr.worker.inputs import InputFile, archives, limits
from sshmr.worker.inputs.listing import Identities
from sshmr.worker.runtime import protocol
from sshmr.worker.runtime.calls import Outcome, Request, outcome_of
from sshmr.worker.runtime.protocol import Frame
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.shuffle.pieces import Piece, ShardStore, read_index
from sshmr.worker.shuffle.runs import Run
from sshmr.worker.spec import JobSpec, TaskSplit
from sshmr.worker.task.program import Partitioning
from sshmr.worker.task.steps import sample_order
from sshmr.worker.task.tasks import AttemptSpec, run_map, run_reduce

HOST = "spark"  # the executors, as one host of the plan
CHUNK_BYTES = 64 << 10  # partitionBy holds up to a thousand at a time
# The result is dealt out in stripes, since the driver can fetch no less than a whole partition.
STRIPE_BYTES = 4 << 20
RESULT_PARTITIONS = 8192
ABANDONED = None
LEASE_SECONDS = 1e9  # the pipe tells the worker that the task has gone
_START = "import sys; sys.path[0] = sys.argv[1]; from sshmr.worker.main import main; main()"
# Spark cancels a task by killing its process, so another one has to remove the folder.
_THEN_REMOVE = '"$@"; chmod -R u+rwX "$0"; rm -rf "$0"'

Item = tuple[int, Any]


class Kit(NamedTuple):
    """What every task of a job needs."""

    spec: JobSpec
    environment: dict[str, str]  # of the worker
    files: list[tuple[str, int, bool]]
    archive: bytes  # the content of `files`
    retries: int
    timeout: float


class Order(NamedTuple):
    task: str
    stage: int
    partition: int
    partitioning: Partitioning | None
    fanout: int  # the partitions that it writes to; 0 for a part of the result
    ranges: int = 0
    readings: Sequence[TaskSplit] = ()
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


class AttemptReport(NamedTuple):
    """What the driver hears of each attempt."""

    id: str
    task: str
    start: float
    end: float
    executor: str
    outcome: Outcome
    is_retried: bool


class Sidecar:
    """The worker of one Spark task."""

    def __init__(self, kit: Kit, process: subprocess.Popen[bytes], workspace: Workspace) -> None:
        self.kit, self.workspace = kit, workspace
        self._process = process
        self._decoder = protocol.Decoder()

    def call(self, request: Request[Any]) -> Outcome:
        return self.exchange(Frame("call", body=request.call._replace(timeout=self.kit.timeout)))

    def exchange(self, request: Frame) -> Outcome:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(protocol.encode(request))
        self._process.stdin.flush()
        while data := os.read(self._process.stdout.fileno(), 1 << 20):
            for frame in list(self._decoder.feed(data)):
                if frame.kind == "reply":
                    return cast(Outcome, frame.body)
                if frame.kind == "lost":
                    raise RuntimeError("the task's folder was removed")
        raise RuntimeError("sshmr's worker ended unexpectedly")

    def prepare(self) -> Outcome:
        """Unpacks the job's files and loads its code. The result is the job's shape."""
        Path(self.workspace.path("uploads", "code")).write_bytes(self.kit.archive)
        return self.call(Request(prepare, "code", self.kit.files, None))


@contextmanager
def _start_sidecar(kit: Kit) -> Iterator[Sidecar]:
    disk = random.choice(os.environ.get("SPARK_LOCAL_DIRS", tempfile.gettempdir()).split(","))
    folder = os.path.abspath(tempfile.mkdtemp(prefix="sshmr-", dir=disk))
    worker = [sys.executable, "-c", _START, str(Path(__file__).absolute().parents[2])]
    with subprocess.Popen(
        ["sh", "-c", _THEN_REMOVE, folder, *worker],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **kit.environment},
        start_new_session=True,
    ) as process:
        sidecar = Sidecar(kit, process, Workspace(folder, kit.spec["folder"]))
        job = {**kit.spec, "work_dir": folder}
        reply = sidecar.exchange(Frame("open", body=(job, LEASE_SECONDS)))
        if "problem" in reply:
            raise RuntimeError(f"{folder}: {reply['problem']['message']}")
        yield sidecar


def result_partition(task: str, offset: int) -> int:
    return (zlib.crc32(task.encode()) + offset // STRIPE_BYTES) % RESULT_PARTITIONS


def load_job(kit: Kit) -> Outcome:
    with _start_sidecar(kit) as sidecar:
        return sidecar.prepare()


def sample(kit: Kit, order: Order, delivered: Iterable[Any]) -> list[tuple[bytes, float]]:
    """Samples the keys of one map. That affects balance alone: if it fails, the maps say why."""
    with _start_sidecar(kit) as sidecar:
        try:
            readings = _stage_input(sidecar, order, delivered)
        except BadInput:
            return []
        sidecar.prepare()
        return list(sidecar.call(Request(sample_order, "sample", readings)).get("result", ()))


def run_task(
    kit: Kit, order: Order, delivered: Iterable[Any], report: Callable[[AttemptReport], None]
) -> Iterator[Item]:
    with _start_sidecar(kit) as sidecar:
        received: list[Any] | None = []
        refusal = None
        try:
            received = (_spool if order.stage else _stage_input)(sidecar, order, delivered)
        except BadInput as error:
            refusal = outcome_of(error, sidecar.workspace.work_dir)
        for tried in range(kit.retries + 1):
            if received is None:  # an earlier task has failed
                break
            attempt, began = f"{order.task}-{os.urandom(4).hex()}", time.time()
            outcome = refusal or _attempt(sidecar, order, attempt, received)
            failure = outcome.get("problem", {})
            if failure.get("kind") in ("damaged", "disk-full"):
                raise RuntimeError(failure["message"])  # Spark may find a better executor
            retry = failure.get("kind") == "error" and tried < kit.retries
            executor = socket.gethostname()
            report(AttemptReport(attempt, order.task, began, time.time(), executor, outcome, retry))
            if not failure:
                yield from _output(sidecar, order, attempt, outcome["result"]["produced"][2])
                return
            if not retry:
                break
    yield from ((partition, ABANDONED) for partition in range(order.fanout))


def _attempt(sidecar: Sidecar, order: Order, name: str, received: list[Any]) -> Outcome:
    """Runs a map on its splits, or a reduce on its pieces."""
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
        return sidecar.call(Request(run_map, attempt, received))
    shard = "in", [order.partition], None  # the driver compares the tallies
    return sidecar.call(Request(run_reduce, attempt, order.stage, *shard, order.ranges))


def _stage_input(sidecar: Sidecar, order: Order, delivered: Iterable[Any]) -> list[TaskSplit]:
    if order.delivery == "path":
        return [_with_file(r, _own_view(r["split"]["file"]), None) for r in order.readings]
    if order.delivery == "lines":
        [reading] = order.readings
        with open(sidecar.workspace.path("uploads/lines"), "xb") as lines:
            for _, line in delivered:
                if "\ufffd" in line:  # what Spark puts in place of bytes that are not UTF-8
                    raise BadInput(
                        "Spark cannot split this file without altering it: it is not clean UTF-8",
                        input=reading["split"]["file"]["path"],
                        next="set --memory to four times its size, so that it is fetched whole",
                    )
                lines.write(line.encode() + b"\n")
        return [{**reading, "copy": "uploads/lines"}]
    staged = {}
    wanted = {reading["split"]["file"]["path"]: reading for reading in order.readings}
    sizes = {url: reading["split"]["file"]["size"] for url, reading in wanted.items()}
    empty = ((url, b"") for url, size in sizes.items() if not size)  # Spark was not asked for them
    for url, content in chain(empty, delivered):
        if len(content) == sizes.get(url):
            reading, packing = wanted[url], archives.recognise(content[: limits.HEAD_BYTES], url)
            Path(sidecar.workspace.path(copy := f"uploads/{reading['file']}")).write_bytes(content)
            file = reading["split"]["file"].copy()
            file["compression"], file["compressed"] = packing, bool(packing)
            staged[url] = _with_file(reading, file, copy)
    if missing := wanted.keys() - staged.keys():
        message = "the input changed after the job was planned"
        raise BadInput(message, input=min(missing), next="run the job again")
    return [staged[url] for url in wanted]


def _with_file(reading: TaskSplit, file: InputFile, copy: str | None) -> TaskSplit:
    return {**reading, "split": {**reading["split"], "file": file}, "copy": copy}


def _own_view(file: InputFile) -> InputFile:
    """Accepts this machine's copy of a planned file. The reader still checks its ends."""
    try:
        status = os.stat(file["path"])
    except OSError:
        return file  # the reader says why
    planned, here = file["identity"], Identities().of(os.path.realpath(file["path"]), status)
    same_disk = planned.rpartition(":")[0] == here.rpartition(":")[0]
    if same_disk or planned.startswith("network:") or status.st_size != file["size"]:
        return file
    return {**file, "inode": status.st_ino, "mtime_ns": status.st_mtime_ns}


def _spool(sidecar: Sidecar, order: Order, items: Iterable[Item]) -> list[tuple[str, str]] | None:
    """Stores a reduce's chunks, which come in any order. The reduce checks each run's digest."""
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
        Piece(*name, order.partition, [runs[offset] for offset in sorted(runs)])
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
        for partition, runs in read_index(path)[0].items():
            for run in runs:
                for offset, data in chunks(run.offset, run.size):
                    yield partition, RunChunk(order.task, version, run, offset, data)
