"""A child's own side: it runs an operation, and may stay for the next task.

Most children run one operation and end, so each task starts clean. One that has imported
packages such as numpy, or holds a DuckDB or the result of a `@sshmr.once` function, stays for the
next task with the same packages and variables. It first forgets all that it can of the task before.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import threading
from contextlib import suppress
from typing import Iterator

from sshmr.worker import jobapi
from sshmr.worker.runtime import protocol
from sshmr.worker.runtime.calls import Invocation, perform
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Frame
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

WINDOW_BYTES = 1 << 19  # of streamed messages; at most two windows are unacknowledged

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class _Server:
    """The connection to the server."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lock = connection, threading.Lock()
        self._incoming = self._read()
        self._streamed, self._awaits_ack = 0, False

    def write(self, frame: Frame) -> int:
        data = protocol.encode(frame)
        with self._lock:
            self._socket.sendall(data)
        return len(data)

    def report(self, progress: int) -> None:
        self.write(Frame("progress", body=progress))

    def stream(self, message: object) -> None:
        self._streamed += self.write(Frame("message", body=message))
        if self._streamed >= WINDOW_BYTES:
            self.write(Frame("window"))
            if self._awaits_ack:  # for the window before this one
                next(self._incoming)
            self._streamed, self._awaits_ack = 0, True

    def next_task(self) -> tuple[Invocation, JobSpec]:
        self._streamed, self._awaits_ack = 0, False
        call, job = next(frame.body for frame in self._incoming if frame.kind == "call")
        return Invocation(*call), job

    def _read(self) -> Iterator[Frame]:
        decoder = protocol.Decoder()
        while data := self._socket.recv(1 << 20):
            yield from decoder.feed(data)
        raise EOFError


def serve(call: Invocation, job: JobSpec, connection: socket.socket) -> None:
    gc.freeze()  # or the first collection would copy every page that is shared with the server
    server, pid = _Server(connection), os.getpid()
    variables, path, inherited = dict(os.environ), list(sys.path), set(sys.modules)
    installed: set[str] = set()
    while True:
        workspace = Workspace(job["work_dir"], job["folder"])
        context = Context(job, workspace, server.report, server.stream)
        threading.Thread(target=context.report_progress, daemon=True).start()
        outcome = perform(call, context)
        outcome["counters"] = jobapi.counters
        if os.getpid() != pid:
            return  # the job's code has forked, and this is its copy
        context.ended.set()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        new = sys.modules.keys() - inherited - installed
        own = _sort_modules(new, installed, workspace)
        has_done_a_task = call.slot and "result" in outcome
        stays = has_done_a_task and (context.keeps_slot or _may_stay(installed, own))
        ours = [name for name in new if name.startswith("sshmr.")]
        server.write(Frame("reply", body=(outcome, stays, ours)))
        if not stays:
            return
        inherited |= new - own.keys() - installed
        earlier, (call, job) = job, server.next_task()
        if job["id"] != earlier["id"]:
            jobapi.once_results.clear()
        if not jobapi.once_results:  # whose objects may belong to the job's own modules
            for name in own:
                sys.modules.pop(name, None)
        jobapi.counters.clear()
        sys.path[:] = path
        sys.path_importer_cache.clear()
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["tempdir"] = None  # it remembers the TMPDIR of the task before
        if os.environ != variables:
            os.environ.clear()
            os.environ.update(variables)


def _sort_modules(names: set[str], installed: set[str], workspace: Workspace) -> dict[str, str]:
    """Adds the modules of packages to `installed`. Returns the job's own, with their files."""
    own, caches = {}, os.path.join(workspace.work_dir, "sshmr-cache-")
    for name in names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith("sshmr."):
            continue
        if file.startswith(workspace.root + os.sep):
            own[name] = file
        elif {"site-packages", "dist-packages"} & {*file.split(os.sep)} or file.startswith(caches):
            installed.add(name)
        elif not file.startswith(_STANDARD_LIBRARY):
            own[name] = file
    return own


def _may_stay(installed: set[str], own: dict[str, str]) -> bool:
    if jobapi.once_results:
        return True
    if not installed or any(file.endswith(".so") for file in own.values()):
        return False  # an extension module cannot be loaded a second time
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return True
    return False  # what the task left running ends with this process group
