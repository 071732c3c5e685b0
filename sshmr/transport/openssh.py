"""Logins through the system's client."""

import re
import socket
from contextlib import suppress

from sshmr.errors import HostError, LoginCutShort
from sshmr.transport import failures
from sshmr.transport.channel import Channel, ProcessChannel
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.settings import Settings, client_version, host_arguments
from sshmr.worker.openssh import BEFORE_LOGIN, diagnose

# All up to the login, such as a banner, and then ssh's own words on how the connection ended.
_CHATTER = re.compile(
    r"\A(?s:.*)^Authenticated to .*\n?|^(Transferred: |Bytes per second: |OpenSSH_|client_loop: "
    r"|Connection to \S+ closed|Read from remote host |sshmr-host-key ).*\n?",
    re.MULTILINE,
)
# Has ssh print the certificate that it checks, which takes OpenSSH 8.5 or later.
_PRINT_KEY = "-oKnownHostsCommand=/bin/sh -c 'echo sshmr-host-key $0 $1 >&2' %t %K"


class _OpenSshChannel(ProcessChannel):
    def __init__(self, settings: Settings, accept_new: bool, command: str, *options: str) -> None:
        checking = f"-oStrictHostKeyChecking={'accept-new' if accept_new else 'yes'}"
        argv = [*settings.ssh_command(*options, checking), *host_arguments(settings.host), command]
        super().__init__(argv, grace=1, prompts=False)

    def stderr_text(self) -> str:
        return _CHATTER.sub("", super().stderr_text())

    def printed_keys(self) -> list[str]:
        """Returns the plain key inside the certificate. A jump host's banner would come earlier."""
        for line in re.findall(rb"^sshmr-host-key (.*)", self._stderr_tail, re.MULTILINE)[-1:]:
            from cryptography.exceptions import UnsupportedAlgorithm
            from cryptography.hazmat.primitives import serialization as forms

            with suppress(ValueError, UnsupportedAlgorithm):
                key = forms.load_ssh_public_key(line)
                plain = key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
                return [plain.decode()]
        return []


def open_openssh(settings: Settings, known_hosts: KnownHosts, command: str) -> Channel:
    """Logs in, and waits until the command prints or ends."""
    if known_hosts.accept_new and not known_hosts.trusted and not known_hosts.has_authority:
        known_hosts.append("")  # which ends the last line, or some versions of ssh glue a key on
    can_print = not settings.get("knownhostscommand") and client_version() >= (8, 5)
    options = [_PRINT_KEY] if known_hosts.has_authority and can_print else []
    channel = _OpenSshChannel(settings, known_hosts.accept_new, command, *options)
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
        printed = channel.printed_keys() if options else []
        channel.endpoint = settings.endpoint(printed or known_hosts.trusted)
    except BaseException:
        channel.close()
        raise
    return channel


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
    probe = _OpenSshChannel(settings, False, "true", "-oLogLevel=DEBUG1")
    probe.recv(settings.login_seconds)
    probe.close()
    found = re.search(r"Server host \w+: (\S+ [\w:+/]+)", probe.stderr_text())
    return found[1] if found else ""
