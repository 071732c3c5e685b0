"""The control loop. It runs no user code and opens no input, so it always answers in time."""

from __future__ import annotations

import gc
import os
import resource
import selectors
import sys
import time
from collections import deque
from contextlib import suppress
from importlib import import_module
from typing import Any, Callable

from sshmr.worker.runtime import machine, processes, protocol
from sshmr.worker.runtime.child import Child, describe
from sshmr.worker.runtime.clock import WakingClock
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

HEARTBEAT_SECONDS = 1.0
FIRST_LEASE_SECONDS = 120.0
# Loaded once here, and not again in every child.
PRELOADED = ("task.tasks", "shuffle.bundles", "task.prepare", "runtime.cleanup", "shuffle.scp")


class Server:
    job: JobSpec
    workspace: Workspace

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._selector = selectors.PollSelector()
        self._selector.register(incoming, selectors.EVENT_READ, self._receive)
        os.set_blocking(outgoing, False)  # a frozen coordinator must not freeze the lease
        self._decoder = protocol.Decoder()
        self._unsent: deque[memoryview] = deque()
        self._children: dict[str, Child] = {}
        self._dying: list[Child] = []
        self._lease = FIRST_LEASE_SECONDS
        self._clock = WakingClock()  # a host that was paused blames neither tasks nor coordinator
        self._heard = self._spoke = self._renewed = self._clock.now()
        self._holds_folder = False
        self._inline: dict[str, Callable[..., tuple[Json, bytes]]] = {
            "open": self._open,
            "read": self._read,
            "write": self._write,
            "stop": self._stop,
        }

    def serve(self) -> None:
        self._send({"id": "hello", "result": machine.describe()})
        with suppress(EOFError, ConnectionError):
            while self._clock.now() - self._heard < self._lease:
                self._turn()
        self._stop()

    def _turn(self) -> None:
        dying = any(child.silent for child in self._children.values())
        ready = self._selector.select(0.01 if dying else 0.25)
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # an earlier handler may have closed it
                key.data()
        # Before the look at the pipes: a child may write its outcome and exit between the two.
        ended = {child for child in self._children.values() if child.reaped()}
        waiting = {key.fd for key, _ in self._selector.select(0)}
        for child in list(self._children.values()):
            if reply := child.reply(dead=child in ended and child.messages not in waiting):
                if "failure" in reply:
                    self._renew_folder()
                self._end(child)
                self._send(reply)
        self._dying = [child for child in self._dying if not child.reaped()]
        if self._clock.now() - self._spoke > HEARTBEAT_SECONDS:
            self._send({})
        if self._clock.now() - self._renewed > HEARTBEAT_SECONDS:
            self._renew_folder()

    def _renew_folder(self) -> None:
        """Without its folder the worker ends, and the next connection reports the loss."""
        self._renewed = self._clock.now()
        if self._holds_folder and not self.workspace.renew():
            raise EOFError

    def _send(self, message: Json, payload: bytes = b"") -> None:
        self._spoke = self._clock.now()
        if not self._unsent:
            self._selector.register(self._outgoing, selectors.EVENT_WRITE, self._flush)
        self._unsent.append(memoryview(protocol.encode(message, payload)))

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            while self._unsent:
                self._unsent[0] = self._unsent[0][os.write(self._outgoing, self._unsent[0]) :]
                if not self._unsent[0]:
                    self._unsent.popleft()
            self._selector.unregister(self._outgoing)

    def _receive(self) -> None:
        with suppress(BlockingIOError):  # both ends may be one socket, and so both non-blocking
            data = os.read(self._incoming, 1 << 20)
            if not data:
                raise EOFError
            self._heard = self._clock.now()
            for request, payload in self._decoder.feed(data):
                if request:  # an empty one is a heartbeat
                    self._handle(request, payload)

    def _handle(self, request: Json, payload: bytes) -> None:
        name = request["op"]
        if name == "exit":
            raise EOFError
        try:
            if name == "cancel":
                if request["id"] in self._children:
                    self._end(self._children[request["id"]])
            elif name in self._inline:
                result, data = self._inline[name](payload, **request["args"])
                self._send({"id": request["id"], "result": result}, data)
            else:
                self._renew_folder()
                self._start(Child(request, self.job, self.workspace, self._clock))
        except EOFError:
            raise
        except Exception as error:
            self._renew_folder()
            self._send({"id": request["id"], **describe(error, self.workspace.work_dir)})

    def _start(self, child: Child) -> None:
        def on_messages() -> None:
            for progress in child.read_messages():
                self._send(progress)
            if child.silent:
                self._selector.unregister(child.messages)

        def on_stderr() -> None:
            if not child.read_stderr():
                self._selector.unregister(child.stderr)

        self._children[child.id] = child
        self._selector.register(child.messages, selectors.EVENT_READ, on_messages)
        self._selector.register(child.stderr, selectors.EVENT_READ, on_stderr)

    def _end(self, child: Child) -> None:
        for pipe in (child.messages, child.stderr):
            with suppress(KeyError):
                self._selector.unregister(pipe)
        child.close()
        self._dying.append(self._children.pop(child.id))

    def _open(
        self, _: bytes, job: JobSpec, work_dir: str, name: str, lease: float
    ) -> tuple[Json, bytes]:
        self.job, self.workspace, self._lease = job, Workspace(work_dir, name), lease
        disk, self._holds_folder = self.workspace.open(), True
        return {"disk": disk, "root": self.workspace.root}, b""

    def _read(self, _: bytes, path: str, offset: int, size: int) -> tuple[Json, bytes]:
        with suppress(FileNotFoundError), open(self.workspace.path(path), "rb") as file:
            return {}, os.pread(file.fileno(), size, offset)
        return {}, b""  # the reader checks size and digest

    def _write(self, data: bytes, path: str, offset: int) -> tuple[Json, bytes]:
        descriptor = os.open(self.workspace.path(path), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.seek(offset)
            file.write(data)
        return {}, b""

    def _stop(self, *_: Any) -> tuple[Json, bytes]:
        self._holds_folder = False  # its removal may follow
        for child in list(self._children.values()):
            self._end(child)
        deadline = time.monotonic() + 2
        while not all(child.reaped() for child in self._dying) and time.monotonic() < deadline:
            time.sleep(0.002)
        return {}, b""


def main() -> None:
    processes.guard_session()
    # The protocol moves off descriptors 0 and 1, where anything might read or print.
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Each operation takes three descriptors, and there is one for every peer.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    sys.dont_write_bytecode = True
    for name in PRELOADED:
        import_module(f"sshmr.worker.{name}")
    gc.freeze()  # or each child's first collection would copy every page
    Server(incoming, outgoing).serve()
    os._exit(0)
