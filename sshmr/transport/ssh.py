"""Logs in by paramiko or the system's ssh, at a pace that stays within the servers' limits."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sshmr.errors import HostError
from sshmr.inventory import Host
from sshmr.transport import choice, failures
from sshmr.transport.channel import Channel
from sshmr.transport.failures import ConnectionDropped, LoginRefused, NeedsOpenSsh
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.openssh import open_openssh
from sshmr.transport.paramiko.credentials import Credentials
from sshmr.transport.paramiko.prompts import has_terminal
from sshmr.transport.quoting import exec_command
from sshmr.transport.settings import Settings, resolve
from sshmr.worker.backoff import pauses

MAX_LOOKUPS = 8
MAX_HANDSHAKES = 32
MAX_HANDSHAKES_PER_SERVER = 6  # by default, sshd starts to drop connections at 10
QUEUE_SECONDS = 0.1
DROP_PATIENCE_SECONDS = 25  # longer than sshd's shortest ban, which looks like a drop


class SshConnector:
    def __init__(self, accept_new: bool) -> None:
        self._accept_new = accept_new
        self._credentials = Credentials()
        self._lookups = threading.Semaphore(MAX_LOOKUPS)
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)
        self._queue = threading.Lock()
        self._lock = threading.Lock()
        self._server_handshakes: dict[str, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(MAX_HANDSHAKES_PER_SERVER)
        )
        self._jump_refusals: dict[tuple[str | None, str], HostError] = {}

    def open(self, host: Host, argv: Sequence[str], timeout: float) -> Channel:
        command = exec_command(argv)
        with self._lookups:
            settings = resolve(host, timeout)
        retries = pauses(patience=min(timeout, DROP_PATIENCE_SECONDS))
        while True:
            try:
                with self._paced(settings.first_server):
                    return self._open_once(settings, command)
            except ConnectionDropped:
                if (pause := next(retries, None)) is None:
                    raise
                time.sleep(pause)

    @contextmanager
    def _paced(self, server: str) -> Iterator[None]:
        with self._lock:
            server_handshakes = self._server_handshakes[server]
        with server_handshakes:
            # The queue moves on even with no slot free, or dead hosts would hold up live ones.
            with self._queue:
                has_slot = self._handshakes.acquire(timeout=QUEUE_SECONDS)
            try:
                yield
            finally:
                if has_slot:
                    self._handshakes.release()

    def _open_once(self, settings: Settings, command: str) -> Channel:
        jumps = settings.get("proxyjump")
        route = (settings.host.ssh_config, settings.expand_tokens(jumps or ""))
        if refusal := self._jump_refusals.get(route):  # a failed login per host would earn a ban
            raise failures.ProxyLoginRefused(refusal.message, **refusal.details)
        try:
            return self._log_in(settings, command)
        except failures.ProxyLoginRefused as error:
            if jumps:
                self._jump_refusals[route] = error
            raise

    def _log_in(self, settings: Settings, command: str) -> Channel:
        known_hosts = KnownHosts(settings, self._accept_new or settings.accepts_new_keys)
        transport = settings.host.transport
        if transport == "openssh":
            return open_openssh(settings, known_hosts, command)
        try:
            if lacking := choice.beyond_paramiko(settings, known_hosts):
                raise failures.needs_openssh(lacking)
            if transport == "auto" and choice.is_better_with_ssh(settings):
                try:
                    return open_openssh(settings, known_hosts, command)
                except LoginRefused:
                    if not has_terminal():  # with one, paramiko can still ask for a secret
                        raise
            from sshmr.transport.paramiko.connection import open_fabric  # takes 200 ms

            return open_fabric(settings, known_hosts, self._credentials, command)
        except NeedsOpenSsh as error:
            if transport != "auto":
                raise
            tried = error.details.get("tried", "")
        return open_openssh(settings, known_hosts, command, tried)
