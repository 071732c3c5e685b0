"""Finds the GPUs and the memory that a host can give to tasks, and all else that `check` shows."""

from __future__ import annotations

import csv
import hashlib
import os
import re
import subprocess
from contextlib import suppress
from typing import Sequence, TypedDict

from sshmr.worker.host.storage import check_space
from sshmr.worker.packages.cache import describe_platform
from sshmr.worker.runtime import machine
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import is_noexec

_MACHINES = ("x86_64", "aarch64", "arm64")
_OLDEST_GLIBC = (2, 25)


class Gpu(TypedDict):
    index: int  # nvidia-smi's
    name: str
    id: str  # for CUDA_VISIBLE_DEVICES
    is_taken: bool  # by another user's process, or a detached sweep


class Equipment(TypedDict):
    gpus: list[Gpu]
    order: str  # the CUDA_DEVICE_ORDER under which their ids hold
    knows_gpus: bool  # nvidia-smi or the login has said which there are
    free_memory: int
    detached: tuple[int, int, list[str]]  # the cores, memory and GPUs that such sweeps hold


class Inspection(TypedDict):
    free: int
    noexec: bool
    fips: bool
    no_sql: str | None  # why queries cannot run here


def survey(context: Context, wants_gpus: bool, attended: Sequence[str] = ()) -> Equipment:
    from sshmr.worker.task.detached import in_use  # which brings all that sweeps need

    _, ram, held = used = in_use(context, list(attended))
    free = re.findall(r"MemAvailable: *(\d+)", machine.read_text("/proc/meminfo"))
    memory = min([machine.total_memory() - ram, *(int(kibibytes) << 10 for kibibytes in free)])
    found = _query("--query-gpu=index,uuid,name") if wants_gpus else []
    users = _query("--query-compute-apps=gpu_uuid,pid") if found else []
    taken = {uuid for uuid, pid in users if not _is_mine(pid)}
    taken |= {u for n, u, _ in found if any(g == n or u.startswith(g) for g in held)}
    gpus = {u: Gpu(index=int(n), name=name, id=n, is_taken=u in taken) for n, u, name in found}
    # nvidia-smi counts by the bus, and CUDA by default puts the fastest first.
    visible, order, allowed = os.environ.get("CUDA_VISIBLE_DEVICES"), "PCI_BUS_ID", []
    order = order if visible is None else os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    is_unclear = order != "PCI_BUS_ID" and len({name for _, _, name in found}) > 1
    for word in [n for n, _, _ in found] if visible is None else map(str.strip, visible.split(",")):
        named = [g for u, g in gpus.items() if word == g["id"] or (word[4:] and u.startswith(word))]
        if len(named) != 1:  # CUDA too stops at the first that it does not know
            break
        is_taken = bool(taken) if is_unclear and word.isdigit() else named[0]["is_taken"]
        allowed.append(Gpu({**named[0], "id": word, "is_taken": is_taken}))
    knows = bool(found) or visible is not None
    return Equipment(gpus=allowed, order=order, knows_gpus=knows, free_memory=memory, detached=used)


def _query(fields: str) -> list[list[str]]:
    """Returns no rows where nvidia-smi is missing, or cannot reach its driver."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", fields, "--format=csv,noheader"]
        lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
        rows = csv.reader(lines, skipinitialspace=True)
        return [row for row in rows if len(row) == fields.count(",") + 1]
    return []


def _is_mine(pid: str) -> bool:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid == os.getuid()
    return False  # it is hidden, or in another container


def inspect_host(context: Context) -> Inspection:
    machine.load_site()  # as for a Python job
    hashlib.sha256()  # the one digest that jobs need
    try:
        hashlib.md5()
        hashlib.blake2b(digest_size=16)
        is_fips = machine.read_text("/proc/sys/crypto/fips_enabled").strip() == "1"
    except (ValueError, TypeError, AttributeError):
        is_fips = True
    free, noexec = check_space(context), is_noexec(context.workspace.root)
    return Inspection(free=free, noexec=noexec, fips=is_fips, no_sql=_why_no_duckdb())


def _why_no_duckdb() -> str | None:
    """Returns why DuckDB's program could not run here, which it finds out without sending it."""
    system = os.uname()
    if system.sysname not in ("Linux", "Darwin") or system.machine not in _MACHINES:
        return f"DuckDB has no build for {system.sysname} on {system.machine}"
    if (platform := describe_platform())["system"] == "macos":
        return None
    if platform["system"] != "glibc":
        return "DuckDB needs glibc, and has no build for musl"
    if tuple(release := platform["release"]) < _OLDEST_GLIBC:
        return "DuckDB needs glibc {}.{}, not glibc {}.{}".format(*_OLDEST_GLIBC, *release)
    with suppress(ImportError):
        import ctypes

        try:
            ctypes.CDLL("libstdc++.so.6")
        except OSError:
            return "DuckDB needs the library libstdc++"
    return None
