"""A worker beside an executor, for one Spark task.

A task changes its folder, environment and priority, so it cannot run in Spark's own Python
process, which other jobs go on to use.
"""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sshmr.worker.host.prepare import prepare
from sshmr.worker.runtime import protocol
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.protocol import Frame, Json
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

LEASE_SECONDS = 1e9  # the pipe tells the worker that the task has gone
_START = "import sys; sys.path[0] = sys.argv[1]; from sshmr.worker.main import main; main()"
# Spark cancels a task by killing its process, so another one has to remove the folder.
_THEN_REMOVE = '"$@"; chmod -R u+rwX "$0"; rm -rf "$0"'


class Kit(NamedTuple):
    """What every task of a job needs."""

    spec: JobSpec
    environment: dict[str, str]  # of the worker
    files: list[tuple[str, int, bool]]
    archive: bytes  # the content of `files`
    retries: int
    timeout: float


class Sidecar:
    def __init__(self, kit: Kit, process: subprocess.Popen[bytes], workspace: Workspace) -> None:
        self.kit, self.workspace = kit, workspace
        self._process = process
        self._decoder = protocol.Decoder()

    def call(self, request: Request[Any]) -> Json:
        """The reply, which has a "result" or a "problem"."""
        return self.exchange(Frame("call", body=request.call._replace(timeout=self.kit.timeout)))

    def exchange(self, request: Frame) -> Json:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(protocol.encode(request))
        self._process.stdin.flush()
        while data := os.read(self._process.stdout.fileno(), 1 << 20):
            for frame in list(self._decoder.feed(data)):
                if frame.kind == "reply":
                    return dict(frame.body)
                if frame.kind == "lost":
                    raise RuntimeError("the task's folder was removed")
        raise RuntimeError("sshmr's worker ended unexpectedly")

    def prepare(self) -> Json:
        """Unpacks the job's files and loads its code. The result is the job's shape."""
        Path(self.workspace.path("uploads", "code")).write_bytes(self.kit.archive)
        return self.call(Request(prepare, "code", self.kit.files, None))


@contextmanager
def start_sidecar(kit: Kit) -> Iterator[Sidecar]:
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
