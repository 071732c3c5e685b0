"""Why a connection failed, in the same words for both SSH transports."""

from __future__ import annotations

import re

from sshmr.errors import HostError, HostUnreachable, LoginCutShort

USE_OPENSSH = "set `transport: openssh` for this host in the inventory"
CHECK_ADDRESS = "check the address and port, and that sshd runs there and no firewall is in the way"


class ConnectionDropped(HostUnreachable):
    """The server hung up before the login, as a busy sshd does."""


class ProxyLoginRefused(HostError):
    """The login failed at a jump host, so it would for every host behind it."""


class UnknownKey(HostError):
    """Its `next` ends in a command, to which the options that name the hosts can be added."""


def dropped(**details: str) -> HostError:
    return ConnectionDropped(
        "the server closed the connection before the login",
        **details,
        next="check that the port is sshd's, and sshd's MaxStartups and PerSourcePenalties",
    )


def unreachable(reason: str, **details: str) -> HostError:
    return HostUnreachable(f"cannot connect: {reason.lower()}", **details, next=CHECK_ADDRESS)


def unknown_address(**details: str) -> HostError:
    return HostUnreachable(
        "the address is unknown", **details, next="check its spelling, or set the host's `address`"
    )


def login_refused(fix: str, hung_up: bool = False, **details: str) -> HostError:
    kind = LoginCutShort if hung_up else HostError
    return kind("the login was refused", **details, next=fix)


def unknown_key(fingerprint: str) -> HostError:
    return UnknownKey(
        "the host key is unknown",
        fingerprint=fingerprint,
        next="if that is the host's fingerprint, trust it with: sshmr check --accept-new",
    )


def changed_key(fingerprint: str, remove_command: str) -> HostError:
    return HostError(
        "the host key has changed, so this may be another machine",
        fingerprint=fingerprint,
        remove=remove_command,
        next="ask the host's owner; if the change is real, remove the old key and accept the new",
    )


def revoked_key(fingerprint: str) -> HostError:
    return HostError(
        "the host key is revoked",
        fingerprint=fingerprint,
        next="have the host's owner install a new host key",
    )


def before_login(stderr: str) -> HostError | None:
    """The failure in ssh's stderr, if it proves that no login was tried."""
    stderr = stderr.strip()
    if re.search(r"Permission denied \(|Too many authentication|key verification failed", stderr):
        return None  # a jump host's refusal is followed by the same lines as a drop
    if "Could not resolve hostname" in stderr:
        return unknown_address(ssh=stderr)
    if reason := re.search(r"(?:connect to host .* port \d+|open failed: [^:]*): (.+)", stderr):
        return unreachable(reason[1].strip(), ssh=stderr)
    if "timed out during banner exchange" in stderr:
        return unreachable("timed out", ssh=stderr)
    if re.search(r"not found|No such file|Connection refused", stderr):
        return proxy_failed(stderr)
    if "exchange_identification" in stderr:
        return dropped(ssh=stderr)
    return None


def proxy_failed(stderr: str) -> HostError:
    # A proxy may log in somewhere itself, so nothing says that another try is harmless.
    kind = ProxyLoginRefused if "Permission denied (" in stderr else HostError
    return kind(
        "the jump host or ProxyCommand failed",
        ssh=stderr.strip(),
        next="make `ssh HOST` work without a prompt: log in to the jump host once to accept "
        "its key, and load yours with ssh-add",
    )
