"""Why a connection failed, in the same words for both SSH transports."""

from sshmr.errors import HostError, HostUnreachable, LoginCutShort
from sshmr.worker.openssh import diagnose, why_unreachable


class ConnectionDropped(HostUnreachable):
    """The server hung up before the login, as a busy sshd does."""


class ProxyLoginRefused(HostError):
    """The login failed at a jump host, so it would for every host behind it."""


class LoginRefused(HostError):
    """The server took none of the keys and passwords that were offered."""


class UnknownKey(HostError):
    """No key is on file. `next` ends in a command, to which the hosts' options can be added."""


def dropped(**details: str) -> HostError:
    return ConnectionDropped(
        "the server closed the connection before the login",
        **details,
        next="check that the port is sshd's, and sshd's MaxStartups and PerSourcePenalties",
    )


def unreachable(reason: str, **details: str) -> HostError:
    fix = "check the address and port, and that sshd runs there and no firewall is in the way"
    return HostUnreachable(f"cannot connect: {reason.lower()}", **details, next=fix)


def unknown_address(**details: str) -> HostError:
    return HostUnreachable(
        "the address is unknown", **details, next="check its spelling, or set the host's `address`"
    )


def stalled_login(output: str) -> HostError:
    return LoginCutShort(
        "the login did not get as far as starting Python",
        output=output,
        next="a login script may be waiting for input: run it in interactive shells only",
    )


def needs_openssh(lacking: str, **details: str) -> HostError:
    fix = "use OpenSSH 7.6 or later here, and no `transport: paramiko` in the inventory"
    return HostError(f"paramiko does not support {lacking}", **details, next=fix)


def unknown_key(fingerprint: str) -> HostError:
    return UnknownKey(
        "the host key is unknown",
        fingerprint=fingerprint,
        next="if that is the host's fingerprint, trust it with: sshmr check --accept-new",
    )


def revoked_key(fingerprint: str) -> HostError:
    return HostError(
        "the host key is revoked",
        fingerprint=fingerprint,
        next="have the host's owner install a new host key",
    )


def not_reached(stderr: str) -> HostError | None:
    """Returns the failure in ssh's stderr, if it proves that no login was tried."""
    match diagnose(stderr):
        case "unknown-address":
            return unknown_address(ssh=stderr)
        case "unreachable" | "silent":
            return unreachable(why_unreachable(stderr), ssh=stderr)
        case "dropped":
            return dropped(ssh=stderr)
    return None


def proxy_failed(stderr: str) -> HostError:
    # A proxy may log in somewhere itself, so nothing says that another try is harmless.
    kind = ProxyLoginRefused if diagnose(stderr) == "refused" else HostError
    return kind(
        "the jump host or ProxyCommand failed",
        ssh=stderr,
        next="make `ssh HOST` work without a prompt: log in to the jump host once to accept "
        "its key, and load yours with ssh-add",
    )
