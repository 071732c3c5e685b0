"""Logins through the system's client."""

import re
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from sshmr.errors import HostError, LoginCutShort
from sshmr.transport import failures
from sshmr.transport.channel import Channel, ProcessChannel
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.settings import Settings, client_version, host_arguments, quote_path
from sshmr.worker.openssh import BEFORE_LOGIN, diagnose

# All up to the login, such as a banner, and then ssh's own words on how the connection ended.
_CHATTER = re.compile(
    r"\A(?s:.*)^Authenticated to .*\n?|^(Transferred: |Bytes per second: |OpenSSH_|client_loop: "
    r"|Connection to \S+ closed|Read from remote host ).*\n?",
    re.MULTILINE,
)


class _OpenSshChannel(ProcessChannel):
    def stderr_text(self) -> str:
        return _CHATTER.sub("", super().stderr_text())


def open_openssh(settings: Settings, known_hosts: KnownHosts, command: str) -> Channel:
    """Logs in, and waits until the command prints or ends."""
    if known_hosts.accept_new and not known_hosts.trusted and not known_hosts.has_authority:
        known_hosts.append("")  # which ends the last line, or some versions of ssh glue a key on
    with ExitStack() as stack:
        key_log, options = None, []
        if known_hosts.has_authority:
            key_log = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sshmr-")), "key")
            options = _key_logging(settings, key_log)
        channel = _start(settings, known_hosts.accept_new, options, command)
        try:
            if not channel.recv(settings.connect_seconds + settings.login_seconds, socket.MSG_PEEK):
                if not channel.has_ended:
                    raise failures.stalled_login(channel.stderr_text().strip())
                channel.close()
                if channel.process.returncode == 255:  # any other status is the command's
                    raise _explain(channel, known_hosts)
            channel.grace = 0  # its exit status is of no further use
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


def _explain(ssh: ProcessChannel, known_hosts: KnownHosts) -> HostError:
    stderr, settings = ssh.stderr_text().strip(), known_hosts.settings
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
                keys="\n".join(settings.identity_files),
                ssh=stderr,
                next="check the user and identity_file, use ssh-add for a key that needs its "
                "passphrase, or log in first with a ControlMaster",
            )
    return LoginCutShort("ssh failed", ssh=stderr, next="check that `ssh HOST true` works")


def _ask_fingerprint(settings: Settings) -> str:
    """Connects again with debugging on, the only way that ssh names a refused host key."""
    probe = _start(settings, False, ["-oLogLevel=DEBUG1"], "true")
    probe.recv(settings.login_seconds)
    probe.close()
    found = re.search(r"Server host \w+: (\S+ [\w:+/]+)", probe.stderr_text())
    return found[1] if found else ""


def _key_logging(settings: Settings, log: Path) -> list[str]:
    """Has ssh write down the certificate that it checks, where it can (OpenSSH 8.5 and later)."""
    if settings.get("knownhostscommand") or (client_version() or (0, 0)) < (8, 5):
        return []
    script = "'echo $1 $2 >\"$0\"'"
    return [f"-oKnownHostsCommand=/bin/sh -c {script} {quote_path(str(log))} %t %K"]


def _logged_keys(log: Path | None) -> list[str]:
    if not (log and log.exists()):
        return []
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_ssh_public_key(log.read_bytes().strip())  # unwraps a certificate
        encoding, form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        return [key.public_bytes(encoding, form).decode()]
    return []
