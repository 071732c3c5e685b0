"""What is remembered about hosts from job to job: caches, downloads and refused logins.

A cache of packages or of map outputs outlives the job that filled it, and that job's record. So
each host that may hold one has a file here, by which `sshmr clean` finds it.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from sshmr.inventory import Cluster, Host
from sshmr.job.packages import short_digest
from sshmr.store.record import encode, jobs_folder, write_whole


def _note(host: Host, folder: str = "caches") -> Path:
    place = encode(replace(host, slots=None, data_dir=None, inputs=()))
    return jobs_folder().with_name(folder) / f"{hashlib.sha256(place).hexdigest()[:32]}.json"


def note_caches(hosts: Iterable[Host]) -> None:
    for host in hosts:
        if not (path := _note(host)).exists():
            with suppress(OSError):  # another process is writing it
                path.parent.mkdir(0o700, exist_ok=True)
                write_whole(path, encode(host))


def with_caches() -> Iterator[Host]:
    for path in sorted(jobs_folder().with_name("caches").glob("*.json")):
        with suppress(OSError, ValueError):
            yield msgspec.json.decode(path.read_bytes(), type=Host)


def forget_caches(hosts: Iterable[Host]) -> None:
    for host in hosts:
        _note(host).unlink(missing_ok=True)


def downloaded_bytes(host: Host) -> int:
    """Returns what queries have paid for going without DuckDB there, since it was last sent."""
    with suppress(OSError, ValueError):
        return int(_note(host, "downloads").read_text())
    return 0


def note_downloaded_bytes(host: Host, total: int) -> None:
    with suppress(OSError):
        (path := _note(host, "downloads")).parent.mkdir(0o700, exist_ok=True)
        path.write_text(str(total))


class Refusals:
    """Refused logins between workers: a file for each version of an inventory, a line a pair.

    sshd adds up an address's refusals and then bans it, so a later job must not repeat them.
    A state folder that cannot be used costs only a repeated login, so its errors are ignored.
    """

    def __init__(self, cluster: Cluster) -> None:
        name = short_digest((cluster.version, cluster.peer_auth), 16)
        self._path = jobs_folder().with_name("refusals") / name
        self._keys = {host.name: short_digest(host, 16) for host in cluster.hosts}
        self._names = {key: name for name, key in self._keys.items()}

    def pairs(self) -> list[tuple[str, str]]:
        """Sources and targets, among this cluster's hosts."""
        names = self._names
        return [(names[a], names[b]) for a, b in self._read() if a in names and b in names]

    def add(self, source: str, target: str) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(0o700, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"{self._keys[source]} {self._keys[target]}\n")

    def forget(self) -> None:
        """Keeps only the pairs with a host that this cluster leaves out."""
        others = [pair for pair in self._read() if not self._names.keys() >= set(pair)]
        with suppress(OSError):
            if others:
                self._path.write_text("".join(f"{a} {b}\n" for a, b in others))
            else:
                self._path.unlink()

    def _read(self) -> list[tuple[str, str]]:
        with suppress(OSError):
            lines = self._path.read_text("latin-1").splitlines()
            return [(a, b) for a, _, b in (line.partition(" ") for line in lines)]
        return []
