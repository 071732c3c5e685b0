"""The control loop. It runs no user code and opens no input, so it always answers in time.

One worker serves one coordinator, and any number of its jobs. A session is one job's use of the
worker: it opens the job's folder, and ends when the coordinator closes it or the folder is lost.
A request runs in a child process, unless the caller marks it as `inline`.
"""

from __future__ import annotations

import os
import selectors
import sys
import time
from contextlib import suppress
from importlib import import_module

from sshmr.worker.runtime import machine, processes, protocol
from sshmr.worker.runtime.calls import Invocation, Outcome, outcome_of, perform
from sshmr.worker.runtime.child import Child
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.machine import LONGEST_STEP_SECONDS, WakingClock
from sshmr.worker.runtime.protocol import Frame
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.spec import JobSpec

LONGEST_HEARTBEAT_SECONDS = 3.0
RENEW_SECONDS = 1.0
FIRST_LEASE_SECONDS = 120.0
IDLE_SLOT_SECONDS = 300.0  # after its job has ended


class Server:
    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._selector = selectors.PollSelector()
        self._selector.register(incoming, selectors.EVENT_READ, self._receive)
        os.set_blocking(outgoing, False)  # a frozen coordinator must not freeze the lease
        self._decoder = protocol.Decoder()
        self._unsent = bytearray()
        self._sessions: dict[int, Context] = {}  # each one's job and folder
        self._stopped: set[int] = set()  # sessions whose folder may now be removed
        self._children: dict[int, Child] = {}
        self._idle: list[Child] = []
        self._dying: list[Child] = []
        self._lease = FIRST_LEASE_SECONDS
        self._clock = WakingClock()  # a host that was paused blames neither tasks nor coordinator
        self._heard = self._spoke = self._renewed = self._clock.now()

    def serve(self, first_frames: bytes) -> None:
        offer = {"cores": machine.usable_cores(), "memory": machine.total_memory()}
        self._send(Frame("machine", body={"python": sys.version_info[:3], **offer}))
        with suppress(EOFError, ConnectionError):
            self._flush()  # before any folder is made, so that the coordinator knows to look for it
            self._handle(first_frames)
            while self._clock.now() - self._heard < self._lease:
                self._poll()
        for child in [*self._children.values(), *self._idle]:
            self._end(child)
        self._await_dying()
        for number, session in self._sessions.items():
            if session.job["ephemeral"] and (number in self._stopped or session.workspace.renew()):
                with suppress(OSError):
                    session.workspace.remove()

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
            self._send(Frame("heartbeat"))
        if now - self._renewed > (RENEW_SECONDS if self._children else heartbeat):
            self._renewed = now
            for number in list(self._sessions):
                self._is_open(number)
            for child in self._spare_slots():
                if now - child.active > IDLE_SLOT_SECONDS:
                    self._end(child)

    # The channel

    def _send(self, *frames: Frame) -> None:
        for frame in frames:
            self._spoke = self._clock.now()
            if not self._unsent:
                self._selector.register(self._outgoing, selectors.EVENT_WRITE, self._flush)
            self._unsent += protocol.encode(frame)

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            while self._unsent:
                del self._unsent[: os.write(self._outgoing, self._unsent)]
            self._selector.unregister(self._outgoing)

    def _receive(self) -> None:
        with suppress(BlockingIOError):  # both ends may be one socket, and so both non-blocking
            data = os.read(self._incoming, 1 << 20)
            if not data:
                raise EOFError
            self._handle(data)

    def _handle(self, data: bytes) -> None:
        self._heard = self._clock.now()
        for frame in self._decoder.feed(data):
            child = self._children.get(frame.call)
            if frame.kind == "call":
                self._call(frame._replace(body=Invocation(*frame.body)))
            elif frame.kind == "cancel" and child:
                self._end(child)
            elif frame.kind == "ack" and child:
                child.acknowledge(frame)
            elif frame.kind == "open":
                self._send(frame._replace(kind="reply", body=self._open(frame)))
            elif frame.kind == "stop":
                self._stop(frame.session)
            elif frame.kind == "close":
                self._close(frame.session)
            elif frame.kind == "exit":
                raise EOFError

    # Sessions

    def _open(self, request: Frame) -> Outcome:
        job, self._lease = request.body
        workspace = Workspace(job["work_dir"], job["folder"])
        try:
            is_plain = job["program"] in ("steps", "grep", "follow")
            if not is_plain or job["script"] or job["in_memory"] or job.get("packages"):
                machine.load_site()  # since more than the worker's own code may be imported
            disk = workspace.open()
        except Exception as error:
            return outcome_of(error, workspace.work_dir)
        # A child changes its current folder, so the path must not be relative.
        job["work_dir"] = workspace.work_dir
        self._sessions[request.session] = Context(job, workspace)
        return {"result": {"disk": disk, "root": workspace.root}}

    def _is_open(self, number: int) -> bool:
        """Renews the session's folder. Without its folder the session ends, and says so."""
        session = self._sessions.get(number)
        if session and (number in self._stopped or session.workspace.renew()):
            return True
        self._close(number)
        self._send(Frame("lost", number))
        return False

    def _stop(self, number: int) -> None:
        """Ends the session's work, so that nothing writes to its folder any more."""
        self._stopped.add(number)
        for child in list(self._children.values()):
            if child.session == number:
                self._end(child)
        self._await_dying()
        if self._sessions.keys() <= self._stopped:
            processes.kill_orphans()

    def _close(self, number: int) -> None:
        self._stop(number)
        self._stopped.remove(number)
        if session := self._sessions.pop(number, None):
            session.workspace.close()

    # Requests

    def _call(self, request: Frame) -> None:
        number, call = request.session, request.body
        if not (call.inline and number in self._sessions) and not self._is_open(number):
            return
        job, workspace = self._sessions[number].job, self._sessions[number].workspace
        if call.inline:
            return self._reply(number, request.call, perform(call, Context(job, workspace)))
        if job.get("packages"):  # a process that has imported one build cannot run another
            from sshmr.worker.packages.imports import entry_of

            job = {**job, "slot_key": job["slot_key"] + entry_of(workspace.root)}
        if gpus := call.variables.get("CUDA_VISIBLE_DEVICES"):
            env = {**job["env"], **call.variables}
            job = {**job, "env": env, "slot_key": job["slot_key"] + gpus}
            self._free_gpus(job)
        try:
            child = self._reuse_slot(request, job) if call.slot else None
            self._children[request.call] = child or self._fork(request, job)
        except OSError as error:
            self._reply(number, request.call, outcome_of(error, workspace.work_dir))

    def _reply(self, number: int, call: int, outcome: Outcome) -> None:
        """Sends the outcome, unless the loss of the job's folder explains its problem."""
        if "result" in outcome or self._is_open(number):
            self._send(Frame("reply", number, call, outcome))

    def _reuse_slot(self, request: Frame, job: JobSpec) -> Child | None:
        for child in sorted(self._idle, key=lambda child: child.job["id"] != job["id"]):
            if child.job["slot_key"] == job["slot_key"]:
                if child.take(request, job):
                    self._idle.remove(child)
                    return child
                self._end(child)
        for child in self._spare_slots():
            self._end(child)
        return None

    def _free_gpus(self, job: JobSpec) -> None:
        """Ends the idle processes of other tasks that may still hold memory on the task's GPUs."""
        gpus = set(job["env"]["CUDA_VISIBLE_DEVICES"].split(","))
        for child in list(self._idle):
            # One of the same job without GPUs has loaded its code, and could see them all.
            theirs = child.job["env"].get("CUDA_VISIBLE_DEVICES")
            overlaps = gpus & set(theirs.split(",")) if theirs else child.job["id"] == job["id"]
            if overlaps and child.job["slot_key"] != job["slot_key"]:
                self._end(child)

    def _spare_slots(self) -> list[Child]:
        return [child for child in self._idle if child.session not in self._sessions]

    def _fork(self, request: Frame, job: JobSpec) -> Child:
        with suppress(ImportError):  # the child reports it
            import_module(request.body.module)  # once here, and not again in every child
            if request.body.slot:
                from sshmr.worker.task.program import PROGRAMS

                import_module(PROGRAMS[job["program"]][0])
                if job["script"]:
                    import_module("sshmr.worker.unpickling")
        child = Child(request, job, self._clock)

        def on_messages() -> None:
            self._send(*child.read_frames())
            if child.silent:
                self._selector.unregister(child.messages)

        def on_stderr() -> None:
            if not child.read_stderr():
                self._selector.unregister(child.stderr)
            self._send(*child.output_frames())

        self._selector.register(child.messages, selectors.EVENT_READ, on_messages)
        self._selector.register(child.stderr, selectors.EVENT_READ, on_stderr)
        return child

    def _finish(self, child: Child, reply: Outcome) -> None:
        self._send(*child.output_frames(is_last=True))
        if child.stays:
            self._idle.append(self._children.pop(child.id))
        else:
            self._end(child)
        self._reply(child.session, child.id, reply)
        self._flush()
        for name in child.modules:  # so that the next child finds them loaded
            with suppress(ImportError):
                import_module(name)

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
