"""Keeps a job's processes from outliving it, and out of the way of the host's own work."""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import stat
import sys
import time
from collections import defaultdict
from contextlib import suppress
from typing import Iterable, Iterator, NamedTuple

from sshmr.worker.runtime.machine import read_text

RSS_UNIT = 1 if sys.platform == "darwin" else 1024
NICENESS = 10
_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031  # Linux's; the fcntl module names it only from Python 3.10
DETACHED = "sshmr-detached"


class _Process(NamedTuple):
    parent: int
    group: int
    cpu: float  # seconds
    runnable: bool


class CpuUse(NamedTuple):
    cpu: float  # seconds
    runnable: set[int]  # the processes that have a core or wait for one


def lower_priority() -> None:
    os.nice(NICENESS)
    # Where Linux schedules sessions as groups, a process's own niceness counts only within one.
    _set_own("autogroup", str(NICENESS))


def _set_own(name: str, value: str) -> None:
    """Writes one of this process's files in /proc, on a system that has it."""
    with suppress(OSError), open(f"/proc/self/{name}", "wb") as file:
        file.write(os.fsencode(value))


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


def widen_pipe(pipe: int, size: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # it may be a socket, or the user's pipes may be at their limit
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, size)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_all(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def kill_orphans() -> None:
    """Ends the daemons that tasks have left. On Linux, the worker's parent has adopted them."""
    parent = os.getppid()
    for _ in range(100):  # again, since the children of one that is killed are adopted in turn
        orphans = {pid for pid in children_of(parent) if _name_of(pid) != DETACHED}
        orphans.discard(os.getpid())
        # Should the parent have died, its place is taken by a process that is not sshmr's.
        if not orphans or os.getsid(0) != parent:
            return
        kill_all(orphans)
        time.sleep(0.001)


def guard_session(is_detached: bool = False) -> None:
    """Forks. The parent stays to kill whatever the worker's tasks have left once it has gone.

    That catches programs that leave their task's process group, as `timeout` and daemons do. The
    guard of a detached sweep's runner takes a name by which the others know to spare it.
    """
    with suppress(PermissionError):
        os.setsid()
    adopts, name = _adopt_orphans(), _name_of(os.getpid())
    _set_own("comm", DETACHED if is_detached else name)
    if not (worker := os.fork()):
        return _set_own("comm", name)
    with suppress(ChildProcessError):  # where SIGCHLD is ignored, the kernel reaps
        while os.wait()[0] != worker:
            pass
    if adopts and not _has_children():  # this spares a look at every process of the host
        os._exit(0)
    killed: set[int] = set()
    # Again until none is new, since a process may fork between the listing and its end.
    while alive := _left_behind() - killed:
        kill_all(alive)
        killed |= alive
    os._exit(0)


def _name_of(pid: int) -> str:
    return read_text(f"/proc/{pid}/comm").strip()


def children_of(pid: int) -> list[int]:
    return list(map(int, read_text(f"/proc/{pid}/task/{pid}/children").split()))


def close_all_but(kept: list[int]) -> None:
    """Closes every descriptor above 2. FreeBSD's /dev/fd may list only 0 to 2."""
    try:
        bound = max(map(int, os.listdir("/proc/self/fd"))) + 1
    except OSError:
        bound = min(os.sysconf("SC_OPEN_MAX"), 1 << 16)
    for low, high in zip([2, *sorted(kept)], [*sorted(kept), bound]):
        os.closerange(low + 1, high)


def _has_children() -> bool:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False


def _adopt_orphans() -> bool:
    """On Linux, makes this process the parent of any descendant that loses its own."""
    with suppress(ImportError, OSError, AttributeError):
        import ctypes  # which a Python may be built without

        return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    return False


def _left_behind() -> set[int]:
    processes = {pid: one for pid, one in _processes().items() if _name_of(pid) != DETACHED}
    family = _descendants(os.getpid(), processes)
    return {*family, *(_session_mates() if os.getsid(0) == os.getpid() else ())}


def cpu_use_of(leader: int) -> CpuUse:
    """Measures the CPU use of a process, its group and its descendants."""
    processes = _processes() if os.path.exists("/proc/self/stat") else _processes_by_ps()
    group = (pid for pid, process in processes.items() if process.group == leader)
    family = {*group, *_descendants(leader, processes)}
    cpu = sum(processes[pid].cpu for pid in family)
    return CpuUse(cpu, {pid for pid in family if processes[pid].runnable})


def _processes() -> dict[int, _Process]:
    found = {}
    for pid in _others():
        if fields := _stat_of(pid):
            cpu = _seconds(fields[11:15])  # its own, and those of children that have ended
            found[pid] = _Process(int(fields[1]), int(fields[2]), cpu, fields[0] == "R")
    return found


def _stat_of(pid: int) -> list[str]:
    """Returns the fields after the process's name, or none if it has gone."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _seconds(ticks: list[str]) -> float:
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def _processes_by_ps() -> dict[int, _Process]:
    import subprocess

    columns = ["-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "time=", "-o", "state="]
    found = {}
    with suppress(OSError, ValueError):
        listing = subprocess.run(["ps", "-A", *columns], capture_output=True).stdout
        for pid, parent, group, clock, state in map(bytes.split, listing.splitlines()):
            parts = reversed(clock.replace(b"-", b":").split(b":"))
            cpu = sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400)))
            found[int(pid)] = _Process(int(parent), int(group), cpu, state.startswith(b"R"))
    return found


def _descendants(ancestor: int, processes: dict[int, _Process]) -> list[int]:
    children = defaultdict(list)
    for pid, process in processes.items():
        children[process.parent].append(pid)
    family = children.pop(ancestor, [])
    for pid in family:
        family += children.pop(pid, [])
    return family


def only_sleepers_hold(pipe: int) -> bool:
    """Whether nothing but `sleep` keeps the pipe open, so that no more output can come."""
    name = f"pipe:[{os.fstat(pipe).st_ino}]"
    programs = set()
    for pid in _session_mates():
        with suppress(OSError):
            if name in _open_files(pid):
                programs.add(_name_of(pid))
    return programs - {""} == {"sleep"}


def writers_in(folder: str) -> dict[int, str]:
    """Finds the worker's processes that have a file in the folder open for writing."""
    prefix, writers = os.path.realpath(folder) + os.sep, {}
    for pid in (os.getpid(), *_session_mates()):
        with suppress(OSError):
            for path in _open_files(pid, stat.S_IWUSR):
                if path.startswith(prefix):
                    writers[pid] = path[len(prefix) :]
    return writers


def _open_files(pid: int, access: int = stat.S_IRUSR | stat.S_IWUSR) -> Iterator[str]:
    for entry in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if os.lstat(link := f"/proc/{pid}/fd/{entry}").st_mode & access:
                yield os.readlink(link)


def _session_mates() -> Iterator[int]:
    for pid in _others():
        with suppress(OSError):
            if os.getsid(pid) == os.getsid(0):
                yield pid


def _others() -> set[int]:
    names = os.listdir("/proc") if os.path.isdir("/proc") else []
    return {int(name) for name in names if name.isdigit()} - {os.getpid()}


class Resources(NamedTuple):
    seconds: float
    peak_memory: int


def usage_of(pid: int) -> Resources:
    """Returns what a running process has used so far, where the system tells."""
    if peak := read_text(f"/proc/{pid}/status").partition("VmHWM:")[2].split():
        return Resources(_seconds(_stat_of(pid)[11:13]), int(peak[0]) << 10)
    return Resources(0, 0)


def usage_of_children() -> Resources:
    """Includes those that still run, such as a DuckDB that waits for the next task."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    ended = Resources(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * RSS_UNIT)
    seconds, peaks = zip(ended, *map(usage_of, children_of(os.getpid())))
    return Resources(sum(seconds), max(peaks))
