"""Chooses a host's transport."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sshmr.transport.channel import Channel
from sshmr.transport.process import open_local

if TYPE_CHECKING:
    from sshmr.inventory import Host
    from sshmr.transport.ssh import SshConnector


class Connector:
    """Opens channels, from any number of threads. Keep one per job: it remembers secrets.

    `accept_new` records the keys of hosts that have none on file. `patience` is how many seconds
    to keep trying a server that drops connections; its default outlasts sshd's shortest ban.
    """

    def __init__(self, accept_new: bool = False, *, patience: float = 25) -> None:
        self._accept_new = accept_new
        self._patience = patience
        self._lock = threading.Lock()
        self._ssh: SshConnector | None = None

    def open(self, host: Host, argv: Sequence[str]) -> Channel:
        """Runs argv on the host. Raises HostUnreachable or HostError."""
        if host.is_local:
            return open_local(argv)
        with self._lock:
            if self._ssh is None:
                from sshmr.transport.ssh import SshConnector  # paramiko takes 200 ms to import

                self._ssh = SshConnector(self._accept_new, self._patience)
        return self._ssh.open(host, argv)
