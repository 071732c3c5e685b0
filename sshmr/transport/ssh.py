"""Paces SSH handshakes, so that a large cluster stays within its servers' limits."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Sequence

from sshmr.inventory import Host
from sshmr.transport.channel import Channel
from sshmr.transport.failures import ConnectionDropped, ProxyLoginRefused
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.openssh import open_openssh
from sshmr.transport.paramiko.connection import open_fabric
from sshmr.transport.paramiko.credentials import Credentials
from sshmr.transport.quoting import exec_command
from sshmr.transport.settings import Settings, resolve

MAX_HANDSHAKES = 32
MAX_HANDSHAKES_PER_SERVER = 6  # by default, sshd starts to drop connections at 10


class SshConnector:
    def __init__(self, accept_new: bool, patience: float) -> None:
        self._accept_new = accept_new
        self._patience = patience
        self._credentials = Credentials()
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)
        self._lock = threading.Lock()
        self._server_handshakes: dict[str, threading.Semaphore] = {}
        self._refusals: dict[tuple[str | None, str], ProxyLoginRefused] = {}

    def open(self, host: Host, argv: Sequence[str]) -> Channel:
        command = exec_command(argv)
        with self._handshakes:
            settings = resolve(host)
        deadline = None
        pause = 0.2
        while True:
            try:
                with self._handshakes_with(settings.first_server), self._handshakes:
                    return self._open_once(settings, command)
            except ConnectionDropped:
                deadline = deadline or time.monotonic() + self._patience
                if time.monotonic() >= deadline:
                    raise
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 3)

    def _handshakes_with(self, server: str) -> threading.Semaphore:
        with self._lock:
            return self._server_handshakes.setdefault(
                server, threading.Semaphore(MAX_HANDSHAKES_PER_SERVER)
            )

    def _open_once(self, settings: Settings, command: str) -> Channel:
        jumps = settings.get("proxyjump")
        route = (settings.host.ssh_config, settings.expand_tokens(jumps or ""))
        if refusal := self._refusals.get(route):  # a failed login per host would earn a ban
            raise ProxyLoginRefused(refusal.message, **refusal.details)
        try:
            return self._log_in(settings, command)
        except ProxyLoginRefused as error:
            if jumps:
                self._refusals[route] = error
            raise

    def _log_in(self, settings: Settings, command: str) -> Channel:
        known_hosts = KnownHosts(settings, self._accept_new or settings.accepts_new_keys)
        if settings.host.transport == "openssh":
            return open_openssh(settings, known_hosts, command)
        return open_fabric(settings, known_hosts, self._credentials, command)
