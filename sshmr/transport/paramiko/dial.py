"""The byte stream to a host's sshd: a TCP connection, `ssh -W`, or a ProxyCommand."""

from __future__ import annotations

import errno
import os
import re
import socket

from sshmr.errors import HostError
from sshmr.transport import failures
from sshmr.transport.openssh import ssh_command, without_prompts
from sshmr.transport.process import ProcessChannel, shut_down
from sshmr.transport.settings import Settings, config_arguments

# `ssh -G` puts a numeric address in brackets, which ssh does not take as a destination.
_JUMP_HOST = re.compile(r"(?P<user>.*@)?\[?(?P<host>.*?)\]?(?::(?P<port>\d+))?")


class Wire:
    def __init__(self, settings: Settings) -> None:
        argv = _proxy_argv(settings)
        self._proxy = ProcessChannel(argv, grace=0.5, env=without_prompts()) if argv else None
        # paramiko closes the socket that it is given, so it gets a copy.
        self._socket = self._proxy.stream if self._proxy else _connect(settings)
        self.paramiko_socket = self._socket.dup()

    def interrupt(self) -> None:
        shut_down(self._socket)

    def close(self) -> None:
        self.interrupt()
        self.paramiko_socket.close()
        if self._proxy:
            self._proxy.close()
        self._socket.close()

    def explain_hang_up(self) -> HostError:
        """Why the stream ended before the login. Call it after close."""
        if self._proxy is None or self._proxy.exit_status == 0:
            return failures.dropped()
        if stderr := self._proxy.stderr_text().strip():
            return failures.not_reached(stderr) or failures.proxy_failed(stderr)
        return failures.dropped()


def _connect(settings: Settings) -> socket.socket:
    source = settings.get("bindaddress")
    try:
        sock = socket.create_connection(
            (settings.hostname, settings.port),
            settings.connect_seconds,
            (source, 0) if source else None,
        )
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
            *ssh_command(settings),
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
