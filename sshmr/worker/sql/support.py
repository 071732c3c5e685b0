"""Whether DuckDB's program could run on this host, found out without sending it."""

from __future__ import annotations

import os
from contextlib import suppress

_MACHINES = ("x86_64", "aarch64", "arm64")
_OLDEST_GLIBC = (2, 25)


def why_unsupported() -> str | None:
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
