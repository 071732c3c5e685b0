"""One Fabric connection, with one long-lived channel."""

from __future__ import annotations

import functools
import logging
import threading
import time
from typing import Any

import fabric
import paramiko
from paramiko.common import MSG_SERVICE_REQUEST

from sshmr.errors import HostError, LoginCutShort
from sshmr.transport import failures
from sshmr.transport.channel import Channel, Endpoint, StderrTail
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.paramiko.credentials import Credentials
from sshmr.transport.paramiko.dial import Wire
from sshmr.transport.paramiko.login import Login
from sshmr.transport.settings import Settings
from sshmr.worker.openssh import fastest_first

IDLE_SECONDS = 5  # paramiko's thread would wake ten times a second for every host
_SSH_ERRORS = (paramiko.SSHException, OSError, EOFError)

# paramiko logs a traceback for every dropped connection, which Python would print to stderr.
_LOG = logging.getLogger("sshmr.paramiko")
_LOG.addHandler(logging.NullHandler())
_LOG.propagate = False


class _Transport(paramiko.Transport):
    """Asks for the login service once, as ssh does.

    paramiko asks again before each key. That costs a round trip, and Go's server hangs up. Its
    own ServiceRequestingTransport polls, and fails on auth_none.
    """

    _has_asked = False

    def _send_message(self, message: paramiko.Message) -> None:
        is_request = not self.authenticated and message.asbytes()[0] == MSG_SERVICE_REQUEST
        if is_request and self._has_asked:
            accepted = paramiko.Message(message.asbytes()[1:])
            self.auth_handler._parse_service_accept(accepted)  # type: ignore[union-attr]
        else:
            self._has_asked |= is_request
            super()._send_message(message)  # type: ignore[misc]


class _Connection(fabric.Connection):  # type: ignore[misc]
    inline_ssh_env = None  # or Fabric would write it into the configuration that all hosts share


class _HostKeyPolicy(paramiko.MissingHostKeyPolicy):
    """The client is given no keys, so every key comes here. Fabric's policy accepts them all."""

    def __init__(self, known_hosts: KnownHosts) -> None:
        self._known_hosts = known_hosts
        self.verified: list[str] = []

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        self.verified = self._known_hosts.verify(f"{key.get_name()} {key.get_base64()}")


class _FabricChannel:
    def __init__(self, wire: Wire, transport: paramiko.Transport, session: paramiko.Channel):
        self.endpoint: Endpoint | None = None
        self._wire = wire
        self._transport = transport
        self._session = session
        self._closing = threading.Lock()
        self._tail = StderrTail(self._read_stderr)

    def send(self, data: bytes) -> None:
        try:
            # sendall copies the remainder for every packet, unless it is a view.
            self._session.sendall(memoryview(data))  # type: ignore[arg-type]
        except (paramiko.SSHException, EOFError) as error:
            raise BrokenPipeError("the SSH connection has ended") from error

    def recv(self, size: int) -> bytes:
        try:
            return self._session.recv(size)
        except _SSH_ERRORS:
            return b""

    def stderr_text(self) -> str:
        if self._session.eof_received or self._session.closed:
            self._tail.wait(1)  # the reason for the end may not be drained yet
        return self._tail.text()

    def close(self) -> None:
        with self._closing:
            _disconnect(self._wire, self._transport)
            self._tail.wait()

    def _read_stderr(self, size: int) -> bytes:
        try:
            return self._session.recv_stderr(size)
        except paramiko.SSHException:
            return b""


def open_fabric(
    settings: Settings, known_hosts: KnownHosts, credentials: Credentials, command: str
) -> Channel:
    policy = _HostKeyPolicy(known_hosts)
    login = Login(settings, credentials)
    wire = Wire(settings)
    transport = _Transport(wire.paramiko_socket)
    started = time.monotonic()
    try:
        _tune(transport, settings, known_hosts)
        connection = _connection(settings, wire, transport, login)
        connection.client.set_missing_host_key_policy(policy)
        connection.open()
        session = _execute(wire, transport, command, settings.login_seconds)
        wire.paramiko_socket.settimeout(IDLE_SECONDS)
    except BaseException as error:
        _disconnect(wire, transport)
        if not isinstance(error, _SSH_ERRORS):
            raise
        timed_out = time.monotonic() - started >= settings.connect_seconds
        raise _explain(error, wire, login, timed_out) from None
    channel = _FabricChannel(wire, transport, session)
    channel.endpoint = settings.endpoint(policy.verified)
    return channel


def _connection(settings: Settings, wire: Wire, transport: paramiko.Transport, login: Login) -> Any:
    return _Connection(
        settings.hostname,
        user=settings.user,
        port=settings.port,
        config=_empty_config(),
        forward_agent=False,
        connect_timeout=settings.connect_seconds + settings.login_seconds,
        connect_kwargs={
            "sock": wire.paramiko_socket,
            "transport_factory": lambda *_, **__: transport,
            "auth_strategy": login,
            "banner_timeout": settings.connect_seconds,
            "auth_timeout": settings.login_seconds,
        },
    )


@functools.cache
def _empty_config() -> Any:
    """`ssh -G` has read the configuration, so Fabric must read no file of its own or of ssh's."""
    return fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)


def _tune(transport: paramiko.Transport, settings: Settings, known_hosts: KnownHosts) -> None:
    transport.set_log_channel(_LOG.name)
    # A rekey that paramiko starts can deadlock with a channel request. sshd starts its own.
    transport.packetizer.REKEY_BYTES = 1 << 40
    transport.packetizer.REKEY_PACKETS = 1 << 31
    options = transport.get_security_options()
    for ours, theirs in (("ciphers", "ciphers"), ("kex", "kexalgorithms"), ("digests", "macs")):
        if allowed := settings.algorithms(theirs):
            setattr(options, ours, [name for name in getattr(options, ours) if name in allowed])
    options.ciphers = fastest_first(options.ciphers)
    # A server has several keys: ask for one that is on file.
    on_file = {key.split()[0] for key in known_hosts.trusted}
    options.key_types = sorted(
        options.key_types,
        key=lambda kind: ("ssh-rsa" if kind.startswith("rsa-") else kind) not in on_file,
    )


def _execute(
    wire: Wire, transport: paramiko.Transport, command: str, seconds: float
) -> paramiko.Channel:
    watchdog = threading.Timer(seconds, wire.interrupt)  # exec_command has no timeout
    watchdog.daemon = True
    watchdog.start()
    try:
        session = transport.open_session()
        session.exec_command(command)
    finally:
        watchdog.cancel()
        watchdog.join()
    return session


def _disconnect(wire: Wire, transport: paramiko.Transport) -> None:
    wire.interrupt()  # first, since a polite goodbye would block on a stalled host
    transport.close()
    if transport.is_alive():
        transport.join()
    wire.close()


def _explain(error: BaseException, wire: Wire, login: Login, timed_out: bool) -> HostError:
    if login.started:
        return LoginCutShort(
            "the server did not start a command after the login",
            ssh=str(error),
            next="check that `ssh HOST true` works, and sshd's MaxSessions",
        )
    if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
        return failures.needs_openssh("the server's algorithms", ssh=str(error))
    return failures.unreachable("timed out") if timed_out else wire.explain_hang_up()
