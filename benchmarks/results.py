"""The measurements, kept in a JSON file that later sittings add to."""

import os
import platform
from pathlib import Path
from statistics import median

import msgspec
import psutil

from benchmarks.measure import Usage


class Result(msgspec.Struct):
    sitting: str  # when the command began: times of different sittings compare poorly
    runs: list[Usage]

    @property
    def median(self) -> Usage:
        return Usage(
            median(run.seconds for run in self.runs),
            median(run.cpu_seconds for run in self.runs),
            median(run.peak_mib for run in self.runs),
        )


class Results(msgspec.Struct):
    scale: float
    machine: str
    workloads: dict[str, dict[str, Result]] = {}

    @classmethod
    def load(cls, path: Path) -> "Results":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def add(self, workload: str, system: str, sitting: str, usage: Usage) -> None:
        systems = self.workloads.setdefault(workload, {})
        if system not in systems or systems[system].sitting != sitting:
            systems[system] = Result(sitting, [])
        systems[system].runs.append(usage)

    def forget(self, workload: str, system: str) -> None:
        systems = self.workloads.get(workload, {})
        systems.pop(system, None)
        if not systems:
            self.workloads.pop(workload, None)


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )
