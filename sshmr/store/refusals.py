"""The logins between workers that were refused, kept from job to job.

sshd adds up an address's refusals and then bans it, so a later job must not repeat them.
"""

import hashlib
from contextlib import suppress

from sshmr.inventory import Cluster
from sshmr.store.record import jobs_folder


class Refusals:
    """One file for each version of an inventory, with a line for each pair.

    A state folder that cannot be used costs only a repeated login, so its errors are ignored.
    """

    def __init__(self, cluster: Cluster) -> None:
        name = _digest((cluster.version, cluster.peer_auth))
        self._path = jobs_folder().with_name("refusals") / name
        self._keys = {host.name: _digest(host) for host in cluster.hosts}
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


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
