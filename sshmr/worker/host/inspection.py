"""What `sshmr check` wants to know about a host."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from typing import TypedDict

from sshmr.worker.host.storage import check_space
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.machine import load_site, read_text
from sshmr.worker.runtime.workspace import is_noexec

_MACHINES = ("x86_64", "aarch64", "arm64")
_OLDEST_GLIBC = (2, 25)


class Inspection(TypedDict):
    free: int
    noexec: bool
    fips: bool
    no_sql: str | None  # why queries cannot run here


def inspect_host(context: Context) -> Inspection:
    load_site()  # as for a Python job
    hashlib.sha256()  # the one digest that jobs need
    return {
        "free": check_space(context),
        "noexec": is_noexec(context.workspace.root),
        "fips": _is_in_fips_mode(),
        "no_sql": _why_no_duckdb(),
    }


def _is_in_fips_mode() -> bool:
    try:
        hashlib.md5()
        hashlib.blake2b(digest_size=16)
    except (ValueError, TypeError, AttributeError):
        return True
    return read_text("/proc/sys/crypto/fips_enabled").strip() == "1"


def _why_no_duckdb() -> str | None:
    """Returns why DuckDB's program could not run here, which it finds out without sending it."""
    system = os.uname()
    if system.sysname not in ("Linux", "Darwin") or system.machine not in _MACHINES:
        return f"DuckDB has no build for {system.sysname} on {system.machine}"
    if system.sysname == "Darwin":
        return None
    libc = ""
    with suppress(OSError, ValueError):
        libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    if not libc.startswith("glibc "):
        return "DuckDB needs glibc, and has no build for musl"
    if tuple(map(int, libc.split()[1].split(".")[:2])) < _OLDEST_GLIBC:
        return f"DuckDB needs glibc {'.'.join(map(str, _OLDEST_GLIBC))}, not {libc}"
    with suppress(ImportError):
        import ctypes

        try:
            ctypes.CDLL("libstdc++.so.6")
        except OSError:
            return "DuckDB needs the library libstdc++"
    return None
