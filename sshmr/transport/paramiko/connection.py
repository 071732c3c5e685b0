"""One Fabric connection with one long-lived channel, over TCP, `ssh -W` or a ProxyCommand."""

import asyncio
import errno
import logging
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import fabric
import paramiko
from paramiko.common import MSG_SERVICE_REQUEST

from sshmr.errors import LoginCutShort
from sshmr.transport import failures
from sshmr.transport.channel import READ_BYTES, Channel, ProcessChannel, shut_down
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.link import start_thread
from sshmr.transport.paramiko.credentials import Credentials
from sshmr.transport.paramiko.login import Login
from sshmr.transport.settings import Settings, config_arguments
from sshmr.worker.openssh import fastest_first

IDLE_SECONDS = 5  # paramiko's thread would wake ten times a second for every host
_SSH_ERRORS = (paramiko.SSHException, OSError, EOFError)
# `ssh -G` puts a numeric address in brackets, which ssh does not take as a destination.
_JUMP_HOST = re.compile(r"(?P<user>.*@)?\[?(?P<host>.*?)\]?(?::(?P<port>\d+))?")
# Keeps Fabric from reading its own files or ssh's, since `ssh -G` has read the latter.
_EMPTY_CONFIG = fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)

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


class _Errand(threading.Event):
    """Does its work after each `set`, in a passing thread: paramiko's reads and writes block."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__()
        self._work, self._waiting, self._working = work, threading.Lock(), threading.Lock()

    def set(self) -> None:
        if self._waiting.acquire(blocking=False):
            start_thread(lambda: self.run(self._waiting.release))

    def run(self, on_start: Callable[[], None] = lambda: None) -> None:
        with self._working, suppress(*_SSH_ERRORS):
            on_start()
            self._work()


class _FabricChannel(Channel):
    def __init__(self, settings: Settings) -> None:
        """Connects to the host's sshd. The channel can be used once `start` has run."""
        argv = _proxy_argv(settings)
        self.proxy = ProcessChannel(argv, grace=0.5, prompts=False) if argv else None
        self._socket = self.proxy.stream if self.proxy else _connect(settings)
        # paramiko closes the socket that it is given, so it gets a copy.
        self.transport = _Transport(self._socket.dup())
        self._unsent: deque[bytes] = deque()
        self._writer, self._stderr_reader = _Errand(self._write), _Errand(self._read_stderr)

    def start(self, command: str, seconds: float) -> None:
        """Runs the command after the login, within `seconds`. exec_command has no timeout."""
        watchdog = threading.Timer(seconds, shut_down, [self._socket])
        watchdog.daemon = True
        watchdog.start()
        try:
            self._session = self.transport.open_session()
            self._session.exec_command(command)
        finally:
            watchdog.cancel()
        self.transport.sock.settimeout(IDLE_SECONDS)
        self._session.in_stderr_buffer.set_event(self._stderr_reader)

    def recv(self, seconds: float) -> bytes:
        self._session.settimeout(max(0, seconds))
        with suppress(*_SSH_ERRORS):
            return self._session.recv(READ_BYTES)
        return b""

    def attach(self, receive: Callable[[bytes], None]) -> None:
        loop, session = asyncio.get_running_loop(), self._session

        def read() -> None:
            has_ended = session.eof_received or session.closed
            while session.recv_ready():
                loop.call_soon_threadsafe(receive, session.recv(1 << 20))
            if has_ended:
                loop.call_soon_threadsafe(receive, b"")

        session.settimeout(None)
        session.in_buffer.set_event(_Errand(read))
        if self.proxy:
            self.proxy.attach_stderr()

    def send(self, data: bytes) -> None:
        self._unsent.append(data)
        self._writer.set()

    def _write(self) -> None:
        data = b"".join([self._unsent.popleft() for _ in range(len(self._unsent))])
        # sendall copies the remainder for every packet, unless it is a view.
        self._session.sendall(memoryview(data))  # type: ignore[arg-type]

    def _read_stderr(self) -> None:
        while self._session.recv_stderr_ready():
            self._keep_stderr(self._session.recv_stderr(READ_BYTES))

    def stderr_text(self) -> str:
        self._stderr_reader.run()
        return super().stderr_text()

    def detach(self) -> None:
        if self.proxy:
            self.proxy.detach()

    def close(self) -> None:
        shut_down(self._socket)  # first, since a polite goodbye would block on a stalled host
        self.transport.close()
        if self.transport.is_alive():
            self.transport.join()
        self.transport.sock.close()
        if self.proxy:
            self.proxy.close()
        self._socket.close()


def open_fabric(
    settings: Settings, known_hosts: KnownHosts, credentials: Credentials, command: str
) -> Channel:
    login = Login(settings, known_hosts, credentials)
    channel = _FabricChannel(settings)
    started = time.monotonic()
    try:
        _tune(channel.transport, settings, known_hosts)
        _Connection(
            settings.hostname,
            config=_EMPTY_CONFIG,
            connect_timeout=settings.connect_seconds + settings.login_seconds,
            connect_kwargs={
                "sock": channel.transport.sock,
                "transport_factory": lambda *_, **__: channel.transport,
                "auth_strategy": login,
                "banner_timeout": settings.connect_seconds,
                "auth_timeout": settings.login_seconds,
            },
        ).open()
        channel.start(command, settings.login_seconds)
    except BaseException as error:
        channel.close()
        if not isinstance(error, _SSH_ERRORS):
            raise
        if login.started:
            raise LoginCutShort(
                "the server did not start a command after the login",
                ssh=str(error),
                next="check that `ssh HOST true` works, and sshd's MaxSessions",
            ) from None
        if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
            raise failures.needs_openssh("the server's algorithms", ssh=str(error)) from None
        if time.monotonic() - started >= settings.connect_seconds:
            raise failures.unreachable("timed out") from None
        proxy = channel.proxy
        if proxy and proxy.process.returncode and (text := proxy.stderr_text().strip()):
            raise failures.not_reached(text) or failures.proxy_failed(text) from None
        raise failures.dropped() from None
    channel.endpoint = settings.endpoint(login.host_keys)
    return channel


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


def _connect(settings: Settings) -> socket.socket:
    address, bind = (settings.hostname, settings.port), settings.get("bindaddress")
    source = (bind, 0) if bind else None
    try:
        sock = socket.create_connection(address, settings.connect_seconds, source)
    except (socket.gaierror, UnicodeError):
        raise failures.unknown_address() from None
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise
        raise failures.unreachable(error.strerror or "timed out") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small messages wait 40 ms
    return sock


def _proxy_argv(settings: Settings) -> list[str] | None:
    if jumps := settings.get("proxyjump"):
        *earlier, last = settings.expand_tokens(jumps).split(",")
        jump = _JUMP_HOST.fullmatch(last)
        assert jump
        return [
            *settings.ssh_command(),
            *config_arguments(settings.host),
            *(["-J", ",".join(earlier)] if earlier else []),
            *(["-p", jump["port"]] if jump["port"] else []),
            *("-W", f"[{settings.hostname}]:{settings.port}"),
            *("--", (jump["user"] or "") + jump["host"]),
        ]
    if command := settings.get("proxycommand"):
        shell = os.environ.get("SHELL") or "/bin/sh"
        return [shell, "-c", f"exec {settings.expand_tokens(command)}"]
    return None
