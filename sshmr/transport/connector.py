"""Opens a channel to any host: as a local process, by paramiko, or by the system's ssh.

Logins keep a pace that stays within the servers' limits. `auto` prefers ssh, which needs no thread
and no slow import, and turns to paramiko where that can ask for a secret.
"""

import errno
import hashlib
import math
import os
import re
import resource
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sshmr.errors import HostError
from sshmr.inventory import Host
from sshmr.transport import failures
from sshmr.transport.channel import Channel, ProcessChannel
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.openssh import open_openssh
from sshmr.transport.paramiko.credentials import Credentials, has_terminal
from sshmr.transport.settings import OLDEST_CLIENT, Settings, client_version, resolve
from sshmr.worker.openssh import pauses

MAX_HANDSHAKES_PER_SERVER = 6  # by default, sshd starts to drop connections at 10
DROP_PATIENCE_SECONDS = 25  # longer than sshd's shortest ban, which looks like a drop
DESCRIPTORS_PER_HOST = 3  # two for the connection, and one for a file on its way
SPARE_DESCRIPTORS = 96

_HOST_KEYS = ("ssh-ed25519 ", "ssh-rsa ", "ecdsa-sha2-")
_PLAIN = re.compile(r"[A-Za-z0-9_./-][A-Za-z0-9_./=:,+-]*")
# Between single quotes tcsh still expands `!`, and fish still reads backslashes.
_UNQUOTABLE = re.compile(r"(['\\!])")


class Connector:
    """Opens channels, from any number of threads. It remembers passwords and passphrases.

    `accept_new` records the keys of hosts that have none on file. The folder `notes` tells which
    hosts only paramiko could log in to, since a refusal of ssh in every job might earn a ban.
    """

    def __init__(self, notes: Path, accept_new: bool = False) -> None:
        self._accept_new, self._notes = accept_new, notes
        self._credentials = Credentials()
        self._server_handshakes: dict[str, threading.Semaphore] = {}
        self._jump_refusals: dict[tuple[str | None, str], HostError] = {}

    def open(self, host: Host, argv: Sequence[str], timeout: float = math.inf) -> Channel:
        """Runs argv on the host, or raises HostError. `timeout` shortens each usual wait."""
        if host.is_local:
            words = [os.path.expanduser(word) if word.startswith("~/") else word for word in argv]
            return ProcessChannel(words, grace=3)
        try:
            settings = resolve(host, timeout)
            return self._open_patiently(settings, " ".join(["exec", *map(_quote, argv)]))
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise _too_many_files() from None

    def _open_patiently(self, settings: Settings, command: str) -> Channel:
        """Waits for the server's turn, and tries again while that drops it before the login."""
        jumps = settings.get("proxyjump")
        route = (settings.host.ssh_config, settings.expand_tokens(jumps or ""))
        fresh = threading.Semaphore(MAX_HANDSHAKES_PER_SERVER)
        retries = pauses(patience=min(settings.timeout, DROP_PATIENCE_SECONDS))
        while True:
            with self._server_handshakes.setdefault(settings.first_server, fresh):
                if refusal := self._jump_refusals.get(route):  # one for each host would earn a ban
                    raise failures.ProxyLoginRefused(refusal.message, **refusal.details)
                try:
                    return self._log_in(settings, command)
                except failures.ProxyLoginRefused as error:
                    if jumps:
                        self._jump_refusals[route] = error
                    raise
                except failures.ConnectionDropped:
                    if (pause := next(retries, None)) is None:
                        raise
            time.sleep(pause)

    def _log_in(self, settings: Settings, command: str) -> Channel:
        known_hosts = KnownHosts(settings, self._accept_new or settings.accepts_new_keys)
        if settings.host.transport == "openssh":
            return open_openssh(settings, known_hosts, command)
        if settings.host.transport == "paramiko" or client_version() < OLDEST_CLIENT:
            return self._open_paramiko(settings, known_hosts, command)
        account = ascii((settings.user, settings.hostname, settings.port)).encode()
        note = self._notes / hashlib.sha256(account).hexdigest()[:32]
        if not os.path.exists(note) or os.path.exists(settings.get("controlpath") or ""):
            try:
                return open_openssh(settings, known_hosts, command)
            except failures.LoginRefused as error:
                # paramiko can ask for a secret, and offers a named key before a full agent's.
                may_help = has_terminal() or "Too many" in error.details["ssh"]
                if not may_help or _beyond_paramiko(settings, known_hosts):
                    raise
        try:
            channel = self._open_paramiko(settings, known_hosts, command)
        except HostError:
            with suppress(OSError):
                note.unlink()
            raise
        with suppress(OSError):
            self._notes.mkdir(0o700, parents=True, exist_ok=True)
            note.touch()
        return channel

    def _open_paramiko(self, settings: Settings, known_hosts: KnownHosts, command: str) -> Channel:
        if lacking := _beyond_paramiko(settings, known_hosts):
            raise failures.needs_openssh(lacking)
        from sshmr.transport.paramiko.connection import open_fabric  # takes 200 ms

        return open_fabric(settings, known_hosts, self._credentials, command)


def _beyond_paramiko(settings: Settings, known_hosts: KnownHosts) -> str | None:
    """Names what this host needs and paramiko lacks, if anything."""
    if not known_hosts.trusted and known_hosts.has_authority:
        return "host certificates"
    if known_hosts.trusted and not any(key.startswith(_HOST_KEYS) for key in known_hosts.trusted):
        return "the type of this host's key"
    # To ignore one of these would weaken the check of the host's key, or miss the host.
    options = ["RevokedHostKeys", "ProxyUseFdpass"]
    if not known_hosts.trusted:
        options += ["KnownHostsCommand", "VerifyHostKeyDNS", "NoHostAuthenticationForLocalhost"]
    return next((option for option in options if settings.enabled(option.lower())), None)


def _quote(word: str) -> str:
    """Quotes for sh, bash, zsh, tcsh and fish alike, as shlex does not. A `~/` is left to them."""
    if "\n" in word:
        raise ValueError("tcsh and fish have no common way to quote a newline")
    if word.startswith("~/"):
        return "~/" + _quote(word[2:])
    if _PLAIN.fullmatch(word):
        return word
    return "'" + _UNQUOTABLE.sub(r"'\\\1'", word) + "'"


def allow_descriptors(hosts: int) -> None:
    """Raises the soft limit, which is 256 on macOS, with room for jump hosts and parallel jobs."""
    needed = SPARE_DESCRIPTORS + DESCRIPTORS_PER_HOST * hosts
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (math.inf if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if needed > hard:
        raise _too_many_files()
    if soft < (wanted := int(min(4 * needed, hard))):
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))


def _too_many_files() -> HostError:
    return HostError(
        "this machine's limit on open files is too low for so many hosts",
        next=f"raise the hard limit (ulimit -Hn) to {SPARE_DESCRIPTORS} "
        f"plus {DESCRIPTORS_PER_HOST} for each host, or more",
    )
