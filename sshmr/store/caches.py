"""Which hosts may hold a cache of packages or of map outputs, so that `sshmr clean` finds them.

A cache outlives the job that filled it, and that job's record. Each host has a file of its own.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from sshmr.inventory import Host
from sshmr.store.record import encode, jobs_folder, write_whole


def _path(host: Host) -> Path:
    place = encode(replace(host, slots=None, data_dir=None, inputs=()))
    return jobs_folder().with_name("caches") / f"{hashlib.sha256(place).hexdigest()[:32]}.json"


def note(hosts: Iterable[Host]) -> None:
    for host in hosts:
        if not (path := _path(host)).exists():
            with suppress(OSError):  # another process is writing it
                path.parent.mkdir(0o700, exist_ok=True)
                write_whole(path, encode(host))


def hosts() -> Iterator[Host]:
    for path in sorted(jobs_folder().with_name("caches").glob("*.json")):
        with suppress(OSError, ValueError):
            yield msgspec.json.decode(path.read_bytes(), type=Host)


def forget(hosts: Iterable[Host]) -> None:
    for host in hosts:
        _path(host).unlink(missing_ok=True)
