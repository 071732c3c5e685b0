"""What `sshmr check` wants to know about a host."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import TypedDict

from sshmr.worker.host.storage import check_space
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.machine import load_site
from sshmr.worker.runtime.workspace import is_noexec
from sshmr.worker.sql.support import why_unsupported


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
        "no_sql": why_unsupported(),
    }


def _is_in_fips_mode() -> bool:
    try:
        hashlib.md5()
        hashlib.blake2b(digest_size=16)
    except (ValueError, TypeError, AttributeError):
        return True
    with suppress(OSError), open("/proc/sys/crypto/fips_enabled") as flag:
        return flag.read().strip() == "1"
    return False
