"""Keeps a job's processes from outliving it, and out of the way of the host's own work."""

from __future__ import annotations

import fcntl
import os
import signal
from contextlib import suppress
from typing import Iterator

NICENESS = 10


def lower_priority() -> None:
    os.nice(NICENESS)
    # Where Linux schedules sessions as groups, a process's own niceness counts only within one.
    with suppress(OSError), open("/proc/self/autogroup", "w") as autogroup:
        autogroup.write(str(NICENESS))


def hold_lifeline(pipe: int) -> None:
    """Has the kernel kill this process group when the pipe's other end closes.

    That happens however the worker dies, and needs no help from code that may be stuck.
    """
    os.set_inheritable(pipe, True)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: kill_group(os.getpid()))
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(pipe, 1)  # returns only if the worker died before the signal was set up
        os._exit(1)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def guard_session() -> None:
    """Forks. The parent stays to kill whatever is left in the session once the worker has gone.

    That catches programs such as `timeout`, which leave their task's process group.
    """
    with suppress(PermissionError):
        os.setsid()
    worker = os.fork()
    if worker == 0:
        return
    os.waitpid(worker, 0)
    killed: set[int] = set()
    # Again until none is new, since a process may fork between the listing and its end.
    while os.getsid(0) == os.getpid() and (alive := set(_session_mates()) - killed):
        for pid in alive:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= alive
    os._exit(0)


def only_sleepers_hold(pipe: int) -> bool:
    """Whether nothing but `sleep` keeps the pipe open, so that no more output can come."""
    name = f"pipe:[{os.fstat(pipe).st_ino}]"
    programs = set()
    for pid in _session_mates():
        with suppress(OSError):
            if name in _open_files(pid):
                with open(f"/proc/{pid}/comm") as program:
                    programs.add(program.read().strip())
    return programs == {"sleep"}


def _open_files(pid: int) -> Iterator[str]:
    for entry in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            yield os.readlink(f"/proc/{pid}/fd/{entry}")


def _session_mates() -> Iterator[int]:
    names = os.listdir("/proc") if os.path.isdir("/proc") else []
    for pid in (int(name) for name in names if name.isdigit()):
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == os.getsid(0):
                yield pid
