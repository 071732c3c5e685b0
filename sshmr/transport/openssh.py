"""The system's client, for logins that paramiko cannot make."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

from sshmr.errors import HostError, LoginCutShort
from sshmr.transport import failures
from sshmr.transport.channel import STDERR_TAIL_BYTES, Channel, ProcessChannel
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.settings import Settings, client_version, host_arguments, quote_path
from sshmr.worker.openssh import BEFORE_LOGIN, diagnose

_LOGGED_IN = "sshmr-logged-in"
_CHATTER = re.compile(
    r"^(Authenticated to |Transferred: |Bytes per second: |OpenSSH_).*\n?", re.MULTILINE
)


class _OpenSshChannel(ProcessChannel):
    def stderr_text(self) -> str:
        return _CHATTER.sub("", super().stderr_text())


def open_openssh(
    settings: Settings, known_hosts: KnownHosts, command: str, skipped: str = ""
) -> Channel:
    """Logs in and starts the command. `skipped` lists the keys that paramiko could not use."""
    if known_hosts.accept_new and not known_hosts.trusted and not known_hosts.has_authority:
        known_hosts.append("")  # which ends the last line, or some versions of ssh glue a key on
    marker = f"{_LOGGED_IN}\n".encode()
    with tempfile.TemporaryDirectory(prefix="sshmr-") as folder:
        key_log = Path(folder, "host-key")
        options = _key_logging(settings, key_log) if known_hosts.has_authority else []
        channel = _start(settings, known_hosts.accept_new, options, f"echo {_LOGGED_IN}; {command}")
        try:
            channel.stream.settimeout(settings.connect_seconds + settings.login_seconds)
            output = b""
            while not output.endswith(marker):  # bytewise, since what follows is the command's
                if not (byte := channel.recv(1)):
                    channel.close()
                    raise _explain(channel, output, known_hosts, skipped)
                output = (output + byte)[-STDERR_TAIL_BYTES:]
            channel.stream.settimeout(None)
            if not known_hosts.trusted:
                known_hosts = KnownHosts(settings, accept_new=False)  # ssh may have added one
            channel.endpoint = settings.endpoint(_logged_keys(key_log) or known_hosts.trusted)
        except BaseException:
            channel.close()
            raise
    return channel


def _start(
    settings: Settings, accept_new: bool, options: list[str], command: str
) -> _OpenSshChannel:
    checking = f"-oStrictHostKeyChecking={'accept-new' if accept_new else 'yes'}"
    argv = [*settings.ssh_command(*options, checking), *host_arguments(settings.host), command]
    return _OpenSshChannel(argv, grace=1, prompts=False)


def _explain(ssh: ProcessChannel, stdout: bytes, known_hosts: KnownHosts, tried: str) -> HostError:
    stderr, settings = ssh.stderr_text().strip(), known_hosts.settings
    if ssh.process.returncode != 255:
        return HostError(
            "the login did not reach a shell that runs commands",
            stdout=stdout.decode(errors="replace").strip(),
            stderr=stderr,
            next="check that `ssh HOST true` returns at once, without asking anything",
        )
    if error := failures.not_reached(stderr):
        return error
    if BEFORE_LOGIN in stderr:
        return failures.proxy_failed(stderr)
    match diagnose(stderr):
        case "revoked-key":
            return failures.revoked_key(_ask_fingerprint(settings))
        case "changed-key":
            return known_hosts.changed(_ask_fingerprint(settings))
        case "unknown-key":
            return failures.unknown_key(_ask_fingerprint(settings))
        case "refused":
            return failures.LoginRefused(
                "the login was refused",
                user=settings.user,
                tried=tried,
                ssh=stderr,
                next="check the user and identity_file, load your key with ssh-add, "
                "or log in first with a ControlMaster",
            )
    return LoginCutShort("ssh failed", ssh=stderr, next="check that `ssh HOST true` works")


def _ask_fingerprint(settings: Settings) -> str:
    """Connects again with debugging on, the only way that ssh names a refused host key."""
    probe = _start(settings, False, ["-oLogLevel=DEBUG1"], "true")
    probe.stream.settimeout(settings.login_seconds)
    probe.recv(1)
    probe.close()
    found = re.search(r"Server host \w+: (\S+ [\w:+/]+)", probe.stderr_text())
    return found[1] if found else ""


def _key_logging(settings: Settings, log: Path) -> list[str]:
    """Has ssh write down the certificate that it checks, where it can (OpenSSH 8.5 and later)."""
    if settings.get("knownhostscommand") or (client_version() or (0, 0)) < (8, 5):
        return []
    script = "'echo $1 $2 >\"$0\"'"
    return [f"-oKnownHostsCommand=/bin/sh -c {script} {quote_path(str(log))} %t %K"]


def _logged_keys(log: Path) -> list[str]:
    if not log.exists():
        return []
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_ssh_public_key(log.read_bytes().strip())  # unwraps a certificate
        encoding, form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        return [key.public_bytes(encoding, form).decode()]
    return []
