"""The byte stream to a host's sshd: a TCP connection, `ssh -W`, or a ProxyCommand."""

from __future__ import annotations

import os
import socket

from sshmr.errors import HostError
from sshmr.transport import failures
from sshmr.transport.openssh import SAFE_OPTIONS, without_prompts
from sshmr.transport.process import ProcessChannel, shut_down
from sshmr.transport.settings import Settings, config_arguments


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
        stderr = self._proxy.stderr_text()
        if not stderr.strip():
            return failures.dropped()
        return failures.before_login(stderr) or failures.proxy_failed(stderr)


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
        raise failures.unreachable(error.strerror or "timed out") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small messages wait 40 ms
    return sock


def _proxy_argv(settings: Settings) -> list[str] | None:
    if jumps := settings.get("proxyjump"):
        *earlier, last = settings.expand_tokens(jumps).split(",")
        return [
            "ssh",
            *config_arguments(settings.host),
            *SAFE_OPTIONS,
            f"-oConnectTimeout={settings.connect_seconds}",
            *(["-J", ",".join(earlier)] if earlier else []),
            *("-W", f"[{settings.hostname}]:{settings.port}"),
            # Only as a URI may a destination carry a port.
            *("--", f"ssh://{last}" if ":" in last and "://" not in last else last),
        ]
    if command := settings.get("proxycommand"):
        if settings.enabled("proxyusefdpass"):
            raise HostError("paramiko cannot use ProxyUseFdpass", next=failures.USE_OPENSSH)
        shell = os.environ.get("SHELL") or "/bin/sh"
        return [shell, "-c", f"exec {settings.expand_tokens(command)}"]
    return None
