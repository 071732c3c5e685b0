"""Opens a channel to any host, whatever its transport."""

from __future__ import annotations

import errno
import math
import resource
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from sshmr.errors import HostError
from sshmr.transport.channel import Channel
from sshmr.transport.process import open_local

if TYPE_CHECKING:
    from sshmr.inventory import Host
    from sshmr.transport.ssh import SshConnector

DESCRIPTORS_PER_HOST = 3  # two for the connection, and one for a file on its way
SPARE_DESCRIPTORS = 96


class Connector:
    """Opens channels, from any number of threads. It remembers passwords and passphrases.

    `accept_new` records the keys of hosts that have none on file.
    """

    def __init__(self, accept_new: bool = False) -> None:
        self._accept_new = accept_new
        self._lock = threading.Lock()
        self._ssh: SshConnector | None = None
        self._hosts: set[str] = set()

    def open(self, host: Host, argv: Sequence[str], timeout: float = math.inf) -> Channel:
        """Runs argv on the host. Raises HostUnreachable or HostError.

        `timeout` shortens each of the usual waits for the host.
        """
        if host.is_local:
            return open_local(argv)
        with self._lock:
            if self._ssh is None:
                from sshmr.transport.ssh import SshConnector  # a local run does without

                self._ssh = SshConnector(self._accept_new)
            self._hosts.add(host.name)
            _allow_descriptors(SPARE_DESCRIPTORS + DESCRIPTORS_PER_HOST * len(self._hosts))
        try:
            return self._ssh.open(host, argv, timeout)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise _too_many_files() from None


def _allow_descriptors(needed: int) -> None:
    """Raises the soft limit, which is 256 on macOS, with room for jump hosts and parallel jobs."""
    soft, hard = (
        math.inf if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if needed > hard:
        raise _too_many_files()
    if soft < (wanted := int(min(4 * needed, hard))):
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )


def _too_many_files() -> HostError:
    return HostError(
        "this machine's limit on open files is too low for so many hosts",
        next=f"raise the hard limit (ulimit -Hn) to {SPARE_DESCRIPTORS} "
        f"plus {DESCRIPTORS_PER_HOST} for each host, or more",
    )
