"""The control loop. It runs no user code and opens no input, so it always answers in time.

One worker serves one coordinator, and any number of its jobs. A session is one job's use of the
worker: it opens the job's folder, and ends when the coordinator closes it or the folder is lost.
A request runs in a child process, unless the caller marks it as `inline`.
"""

from __future__ import annotations

import os
import selectors
import time
from collections import deque
from contextlib import suppress
from importlib import import_module
from typing import Callable, NamedTuple

from sshmr.worker.runtime import cleanup, machine, protocol
from sshmr.worker.runtime.calls import operation_of, outcome_of, perform
from sshmr.worker.runtime.child import Child
from sshmr.worker.runtime.clock import LONGEST_STEP_SECONDS, WakingClock
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

LONGEST_HEARTBEAT_SECONDS = 3.0
RENEW_SECONDS = 1.0
FIRST_LEASE_SECONDS = 120.0
IDLE_SLOT_SECONDS = 300.0  # after its job has ended


class Session(NamedTuple):
    job: JobSpec
    workspace: Workspace


class Server:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._selector = selectors.PollSelector()
        self._selector.register(incoming, selectors.EVENT_READ, self._receive)
        os.set_blocking(outgoing, False)  # a frozen coordinator must not freeze the lease
        self._decoder = protocol.Decoder()
        self._unsent: deque[memoryview] = deque()
        self._sessions: dict[int, Session] = {}
        self._stopped: set[int] = set()  # sessions whose folder may now be removed
        self._children: dict[int, Child] = {}
        self._idle: list[Child] = []
        self._dying: list[Child] = []
        self._lease = FIRST_LEASE_SECONDS
        self._clock = WakingClock()  # a host that was paused blames neither tasks nor coordinator
        self._heard = self._spoke = self._renewed = self._clock.now()
        self._controls: dict[str, Callable[[Json], None]] = {
            "open": self._open,
            "stop": self._stop,
            "close": self._close,
            "cancel": self._cancel,
            "ack": self._acknowledge,
        }

    def serve(self, first_frames: bytes) -> None:
        self._send({"machine": machine.describe()})
        with suppress(EOFError, ConnectionError):
            self._handle(first_frames)
            while self._clock.now() - self._heard < self._lease:
                self._poll()
        for child in [*self._children.values(), *self._idle]:
            self._end(child)
        self._await_dying()
        for number, (job, workspace) in self._sessions.items():
            if job["ephemeral"] and (number in self._stopped or workspace.renew()):
                with suppress(OSError):
                    workspace.remove()

    def _poll(self) -> None:
        exiting = any(child.silent for child in self._children.values())
        step = 0.25 if self._children or self._dying else LONGEST_STEP_SECONDS
        for key, _ in self._selector.select(0.01 if exiting else step):
            if self._selector.get_map().get(key.fd) is key:  # an earlier handler may have closed it
                key.data()
        # Before the look at the pipes: a child may write its outcome and exit between the two.
        ended = {child for child in self._children.values() if child.reaped()}
        waiting = {key.fd for key, _ in self._selector.select(0)} if ended else set()
        for child in list(self._children.values()):
            dead = child in ended and child.messages not in waiting
            if child.id in self._children and (reply := child.reply(dead)):
                self._finish(child, reply)
        self._dying = [child for child in self._dying if not child.reaped()]
        now = self._clock.now()
        # No more often than is needed, since the coordinator hears hundreds of hosts.
        heartbeat = min(self._lease / 10, LONGEST_HEARTBEAT_SECONDS)
        if now - self._spoke > heartbeat:
            self._send({})
        if now - self._renewed > (RENEW_SECONDS if self._children else heartbeat):
            self._renewed = now
            for number in list(self._sessions):
                self._is_open(number)
            for child in self._spare_slots():
                if now - child.active > IDLE_SLOT_SECONDS:
                    self._end(child)

    # The channel

    def _send(self, message: Json) -> None:
        self._spoke = self._clock.now()
        if not self._unsent:
            self._selector.register(self._outgoing, selectors.EVENT_WRITE, self._flush)
        self._unsent.append(memoryview(protocol.encode(message)))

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
            self._handle(data)

    def _handle(self, data: bytes) -> None:
        self._heard = self._clock.now()
        for request in filter(None, self._decoder.feed(data)):  # empty ones are heartbeats
            if request["op"] == "exit":
                raise EOFError
            self._controls.get(request["op"], self._call)(request)

    # Sessions

    def _open(self, request: Json) -> None:
        job: JobSpec = request["job"]
        workspace, self._lease = Workspace(job["work_dir"], job["folder"]), request["lease"]
        try:
            if _runs_python(job):
                machine.load_site()
            opened = {"disk": workspace.open(), "root": workspace.root}
        except Exception as error:
            self._send({"id": request["id"], **outcome_of(error, workspace.work_dir)})
        else:
            # A child changes its current folder, so the path must not be relative.
            job["work_dir"] = workspace.work_dir
            self._sessions[request["session"]] = Session(job, workspace)
            self._send({"id": request["id"], "result": opened})

    def _is_open(self, number: int) -> bool:
        """Renews the session's folder. Without its folder the session ends, and says so."""
        session = self._sessions.get(number)
        if session and (number in self._stopped or session.workspace.renew()):
            return True
        self._close({"session": number})
        self._send({"lost": number})
        return False

    def _stop(self, request: Json) -> None:
        """Ends the session's work, so that nothing writes to its folder any more."""
        self._stopped.add(number := request["session"])
        for child in list(self._children.values()):
            if child.session == number:
                self._end(child)
        self._await_dying()
        if self._sessions.keys() <= self._stopped:
            cleanup.kill_orphans()

    def _close(self, request: Json) -> None:
        self._stop(request)
        self._stopped.remove(number := request["session"])
        if session := self._sessions.pop(number, None):
            session.workspace.close()

    # Requests

    def _call(self, request: Json) -> None:
        number = request["session"]
        if not (request.get("inline") and number in self._sessions) and not self._is_open(number):
            return
        job, workspace = self._sessions[number]
        if request.get("inline"):
            outcome = perform(request, Context(job, workspace))
        else:
            try:
                return self._start(request, job)
            except OSError as error:
                outcome = outcome_of(error, workspace.work_dir)
        if "result" in outcome or self._is_open(number):
            self._send({"id": request["id"], **outcome})

    def _start(self, request: Json, job: JobSpec) -> None:
        if job.get("packages"):  # a process that has imported one build cannot run another
            from sshmr.worker.packages.imports import entry_of

            entry = entry_of(self._sessions[request["session"]][1].root)
            job = {**job, "slot_key": job["slot_key"] + entry}
        child = self._reuse_slot(request, job) if request.get("slot") else None
        if child is None:
            operation_of(request)  # loaded once here, and not again in every child
            if request.get("slot"):
                from sshmr.worker.task.program import preload_program

                with suppress(ImportError):  # the child reports it
                    preload_program(job)
            child = Child(request, job, self._clock)
            self._watch(child)
        self._children[child.id] = child

    def _reuse_slot(self, request: Json, job: JobSpec) -> Child | None:
        for child in sorted(self._idle, key=lambda child: child.job["id"] != job["id"]):
            if child.job["slot_key"] == job["slot_key"]:
                if child.take(request, job):
                    self._idle.remove(child)
                    return child
                self._end(child)
        for child in self._spare_slots():
            self._end(child)
        return None

    def _spare_slots(self) -> list[Child]:
        return [child for child in self._idle if child.session not in self._sessions]

    def _watch(self, child: Child) -> None:
        def on_messages() -> None:
            for message in child.read_messages():
                self._send(message)
            if child.silent:
                self._selector.unregister(child.messages)

        def on_stderr() -> None:
            if not child.read_stderr():
                self._selector.unregister(child.stderr)

        self._selector.register(child.messages, selectors.EVENT_READ, on_messages)
        self._selector.register(child.stderr, selectors.EVENT_READ, on_stderr)

    def _finish(self, child: Child, reply: Json) -> None:
        if child.stays:
            self._idle.append(self._children.pop(child.id))
        else:
            self._end(child)
        if "result" in reply or self._is_open(child.session):
            self._send(reply)
            self._flush()
        for name in child.modules:  # so that the next child finds them loaded
            with suppress(ImportError):
                import_module(name)

    def _cancel(self, request: Json) -> None:
        if child := self._children.get(request["id"]):
            self._end(child)

    def _acknowledge(self, request: Json) -> None:
        if child := self._children.get(request["id"]):
            child.write({})

    def _end(self, child: Child) -> None:
        for pipe in (child.messages, child.stderr):
            with suppress(KeyError):
                self._selector.unregister(pipe)
        child.close()
        if child in self._idle:
            self._idle.remove(child)
        else:
            del self._children[child.id]
        self._dying.append(child)

    def _await_dying(self) -> None:
        deadline = time.monotonic() + 2
        while not all(child.reaped() for child in self._dying) and time.monotonic() < deadline:
            time.sleep(0.001)


def _runs_python(job: JobSpec) -> bool:
    """Whether anything but the worker's own code may be imported."""
    is_plain = job["program"] in ("steps", "grep")
    return not is_plain or bool(job["script"] or job["in_memory"] or job.get("packages"))
