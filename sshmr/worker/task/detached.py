"""A detached sweep on a host: runners that outlive the worker, and a queue of files.

An item is a file that moves from `todo` to `running/SLOT`, and its outcome appears in `done/SLOT`.
Each move is a rename, so that only one runner or coordinator gets it, and a reboot loses nothing
but the items that were running. A runner holds the lock on its file, and ends with the queue.
"""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, TypedDict

from sshmr.worker.codec.values import encode_value
from sshmr.worker.errors import Failure
from sshmr.worker.runtime import processes
from sshmr.worker.runtime.child import death
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import make_folders
from sshmr.worker.spec import PICKLED_STEPS
from sshmr.worker.task.environment import task_folder
from sshmr.worker.task.sweep import SweepProgram, failure_line

HELD_BYTES = 1 << 30  # of a runner's outcomes. With more, it waits for the caller
VISIT_SECONDS = 1.0
_KILLS_AT_LOGOUT = """busctl get-property org.freedesktop.login1 /org/freedesktop/login1
    org.freedesktop.login1.Manager KillUserProcesses"""


class Terms(TypedDict):
    retries: int
    needs: tuple[int, int, int]  # a runner's cores, GPUs and memory
    gpus: list[str]  # all that the sweep was given. Runners of an earlier call keep theirs


class Visit(TypedDict):
    done: dict[str, int]  # the sizes of outcomes, by their paths in the job's folder
    is_busy: bool


def _folder(context: Context, name: str) -> Path:
    return Path(make_folders(context.workspace.root, f"detached/{name}"))


def _is_held(lock: Path) -> bool:
    with open(lock, "ab") as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    return True


def _write(path: Path, content: bytes, durably: bool) -> None:
    with open(draft := path.parent.parent / f".{os.getpid()}", "wb") as file:
        file.write(content)
        file.flush()
        if durably:
            os.fsync(file.fileno())
    draft.rename(path)


def _requeue(context: Context, slot: int | str) -> None:
    for item in _folder(context, f"running/{slot}").iterdir():
        item.rename(_folder(context, "todo") / item.name)


def inventory(context: Context) -> list[str]:
    """Returns the names of all its items. Those of runners that have died are waiting again."""
    todo = _folder(context, "todo")
    for lock in _folder(context, "runners").iterdir():
        if not _is_held(lock):
            _requeue(context, lock.name)
    for path in todo.glob("*"):
        if not path.stat().st_size:  # it had not reached the disk
            path.unlink()
    # In the order in which they move, so that none slips through.
    patterns = "todo/*", "running/*/*", "done/*/*"
    return [path.name for pattern in patterns for path in todo.parent.glob(f"{pattern}[0-9]")]


def deliver(context: Context, items: dict[str, bytes]) -> None:
    for name, content in items.items():
        _write(_folder(context, "todo") / name, content, durably=False)


def withdraw(context: Context, share: int) -> list[str]:
    """Gives up the last of the waiting items: one in `share`, and at least one."""
    waiting, names = sorted(_folder(context, "todo").iterdir()), []
    for path in waiting[-max(1, len(waiting) // share) :]:
        with suppress(FileNotFoundError):
            path.unlink()
            names.append(path.name)
    return names


def visit(context: Context, slot: int, slots: int, taken: list[str], terms: Terms) -> Visit:
    """Removes the `taken` outcomes, sees that the slot's runner is at work, and waits for more."""
    if not os.path.exists(context.workspace.path("files", PICKLED_STEPS)):
        stop_runners(context)
        context.workspace.remove()  # the rest too, so that the host is set up anew
    for path in taken:
        os.unlink(context.workspace.path(path))
    lock, deadline = _folder(context, "runners") / str(slot), time.monotonic() + VISIT_SECONDS
    _folder(context, f"done/{slot}")
    mine = [f for f in _folder(context, "done").glob("[0-9]*") if int(f.name) % slots == slot]
    if not _is_held(lock):
        _requeue(context, slot)
        if any(_folder(context, "todo").iterdir()):
            _start_runner(context, lock, terms)
    while True:
        is_busy = _is_held(lock)
        paths = (path for folder in mine for path in folder.iterdir())
        done = {str(p.relative_to(context.workspace.root)): p.stat().st_size for p in paths}
        if done or not is_busy or time.monotonic() > deadline:
            return Visit(done=done, is_busy=is_busy)
        time.sleep(0.02)


def _start_runner(context: Context, lock: Path, terms: Terms) -> None:
    cpus, count, ram = terms["needs"]
    with open(lock.parent.with_name("starting"), "wb") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        held = in_use(context, [])[2]
        if len(gpus := [gpu for gpu in terms["gpus"] if gpu not in held][:count]) == count:
            context.job["env"].update({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
            work = partial(_supervise, context, int(lock.name), terms["retries"])
            _daemon(lock, work, f"{cpus} {ram} {' '.join(gpus)}")


def wait_for_gpus(context: Context, gpus: list[str]) -> None:
    """A job that was set up before a sweep was left may be given the GPUs of its runners."""
    if set(gpus) & set(in_use(context, [])[2]):
        print(f"waiting for GPU {','.join(gpus)}, which a detached sweep holds", file=sys.stderr)
    while set(gpus) & set(in_use(context, [])[2]):
        time.sleep(0.2)


def _daemon(lock: Path, work: Callable[[], object], needs: str = "") -> None:
    """Starts the work in a session of its own, which holds the lock. It notes its pid and needs."""
    with open(lock, "wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if pid := os.fork():
            while not (lock.stat().st_size or os.waitpid(pid, os.WNOHANG)[0]):
                time.sleep(0.002)
            return
        try:
            for descriptor in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            processes.close_all_but([file.fileno()])
            processes.guard_session(is_detached=True)
            file.write(f"{os.getpid()} {needs}".encode())
            work()
        finally:
            os._exit(0)


def _supervise(context: Context, slot: int, retries: int) -> None:
    """Runs the queue in a child, and in another whenever an item ends that one."""
    crashes: Counter[str] = Counter()
    while True:
        if not (pid := os.fork()):
            return _work(context, slot)
        status = os.waitpid(pid, 0)[1]
        if not (begun := list(_folder(context, f"running/{slot}").iterdir())):
            return
        crashes[(item := begun[0]).name] += 1
        if crashes[item.name] <= retries:
            item.rename(_folder(context, "todo") / item.name)
        else:
            _finish(context, item, (failure_line(death(status)), "", {}))


def _work(context: Context, slot: int) -> None:
    todo, running = _folder(context, "todo"), _folder(context, f"running/{slot}")
    done, held, program = _folder(context, f"done/{slot}"), 0, None
    with task_folder(context, f"runner-{os.urandom(6).hex()}", f"m{slot:05}", slot):
        while names := sorted(os.listdir(todo)):
            for name in names:
                if held > HELD_BYTES:  # unless some were collected meanwhile
                    held = sum(path.stat().st_size for path in done.iterdir())
                if held > HELD_BYTES:
                    return
                try:
                    os.rename(todo / name, item := running / name)
                except FileNotFoundError:  # another has it
                    continue
                try:
                    program = program or SweepProgram(context, None)
                    outcome = program.run_alone(item.read_bytes())
                except Failure as failure:
                    outcome = failure_line(failure), "", {}
                held += _finish(context, item, outcome)


def _finish(context: Context, item: Path, outcome: tuple[bytes, str, dict[str, bool]]) -> int:
    """Stores a line as a task would send it, after what the item printed and the files it read."""
    os.stat(context.workspace.path("files", PICKLED_STEPS))  # no item is blamed for a wiped folder
    content = encode_value(outcome[1:]) + b"\n" + outcome[0]
    _write(_folder(context, f"done/{item.parent.name}") / item.name, content, durably=True)
    item.unlink()
    return len(content)


def start_probe(context: Context, lock: str) -> bool:
    """Leaves a process behind. Also tells whether systemd is set to end it, perhaps much later."""
    _daemon(Path(lock), lambda: time.sleep(30))
    with suppress(OSError, subprocess.SubprocessError):
        return b"true" in subprocess.check_output(_KILLS_AT_LOGOUT.split(), timeout=5)
    return False


def end_probe(context: Context, lock: str) -> bool:
    """Tells whether the process has outlived its login."""
    is_alive = _is_held(Path(lock))
    _stop(Path(lock))
    return is_alive


def in_use(context: Context, attended: list[str]) -> tuple[int, int, list[str]]:
    """Returns the cores, memory and GPUs of this user's runners, less those of attended jobs."""
    locks = Path(context.workspace.work_dir).glob("sshmr-*/detached/runners/*")
    others = (lock for lock in locks if not any(job in str(lock) for job in attended))
    notes = [note for lock in filter(_is_held, others) if (note := lock.read_text().split())]
    cpus, ram = (sum(int(note[n]) for note in notes) for n in (1, 2))
    return cpus, ram, [gpu for note in notes for gpu in note[3:]]


def stop_runners(context: Context) -> None:
    for lock in _folder(context, "runners").iterdir():
        _stop(lock)


def _stop(lock: Path) -> None:
    """Kills the daemon, whose guard then ends all that it has started, and lets go of the lock."""
    for _ in range(500):
        if not _is_held(lock):
            return
        with suppress(OSError, ValueError):
            os.kill(int(lock.read_text().partition(" ")[0]), signal.SIGKILL)
        time.sleep(0.01)
