"""The time, CPU and memory of a command and of everything it starts. Linux only."""

import ctypes
import resource
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36
SAMPLE_SECONDS = 0.1
SAMPLING_SHARE = 0.03  # of a core, since a look at hundreds of servers would slow the case
LINGER_SECONDS = 10


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mib: float


class _Sampler(threading.Thread):
    """Watches all our descendants, which include any servers that a case has set up."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self.peak_bytes = 0
        self._cpu: dict[psutil.Process, float] = {}
        self._sample()
        self._cpu_before = sum(self._cpu.values())

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu.values()) - self._cpu_before

    def run(self) -> None:
        pause = SAMPLE_SECONDS / 16  # short at first, or a quick command is never seen
        while not self.done.wait(max(pause, self._cost / SAMPLING_SHARE)):
            self._sample()
            pause = min(2 * pause, SAMPLE_SECONDS)

    def _sample(self) -> None:
        resident, began = 0, time.thread_time()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                times = process.cpu_times()
                self._cpu[process] = times.user + times.system
                resident += process.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, resident)
        self._cost = time.thread_time() - began


def measure(script: str, env: dict[str, str], folder: Path) -> Usage:
    # Orphans, such as the JVM that outlives PySpark, become our children and so stay in view.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    servers = set(psutil.Process().children())
    sampler = _Sampler()
    reaped_before = _cpu_of_reaped_children()
    log = folder / "log"
    with log.open("wb") as sink:
        sampler.start()
        start = time.perf_counter()
        try:
            status = subprocess.call(
                ["bash", "-e", "-o", "pipefail", "-c", script],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
            )
            seconds = time.perf_counter() - start
        finally:
            _reap(set(psutil.Process().children()) - servers)
            sampler.done.set()
            sampler.join()
    if status:
        raise CommandFailed(f"exit status {status}\n{log.read_text(errors='replace')[-2000:]}")
    # Both undercount: the kernel omits children that nobody waits for (Spark's Python workers),
    # and samples miss a process's last moments.
    cpu_seconds = max(_cpu_of_reaped_children() - reaped_before, sampler.cpu_seconds)
    return Usage(round(seconds, 3), round(cpu_seconds, 3), round(sampler.peak_bytes / 2**20, 1))


def _reap(orphans: set[psutil.Process]) -> None:
    _, lingering = psutil.wait_procs(orphans, LINGER_SECONDS)
    for process in lingering:  # it would take cores from the next case
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(lingering)


def _cpu_of_reaped_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
