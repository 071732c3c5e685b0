"""`transport: openssh`: the system's client, for logins that paramiko cannot make."""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from sshmr.errors import HostError, LoginCutShort
from sshmr.transport import failures
from sshmr.transport.channel import STDERR_TAIL_BYTES, Channel
from sshmr.transport.known_hosts import KnownHosts
from sshmr.transport.process import ProcessChannel
from sshmr.transport.settings import LOGIN_SECONDS, Settings, host_arguments, quote_path, run_tool

# These overrule the user's configuration, which is written for interactive logins.
SAFE_OPTIONS = (
    "-T",
    "-oBatchMode=yes",
    "-oForwardAgent=no",
    "-oForwardX11=no",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    "-oRemoteCommand=none",
    "-oControlMaster=no",  # uses a master that exists, but leaves none behind
    "-oLogLevel=VERBOSE",  # tells a drop before the login from one after it
)

_LOGGED_IN = "sshmr-logged-in"
_CHATTER = re.compile(
    r"^(Authenticated to |Transferred: |Bytes per second: |OpenSSH_).*\n?", re.MULTILINE
)


class _OpenSshChannel(ProcessChannel):
    def stderr_text(self) -> str:
        return _CHATTER.sub("", super().stderr_text())


def without_prompts() -> dict[str, str]:
    """An environment in which no ssh, not even a jump host's, opens a dialog."""
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}


def open_openssh(settings: Settings, known_hosts: KnownHosts, command: str) -> Channel:
    if known_hosts.accept_new and not known_hosts.trusted and not known_hosts.has_authority:
        known_hosts.end_last_line()
    with tempfile.TemporaryDirectory(prefix="sshmr-") as folder:
        key_log = Path(folder, "host-key")
        options = _key_logging(settings, key_log) if known_hosts.has_authority else []
        channel = _start(settings, known_hosts.accept_new, options, f"echo {_LOGGED_IN}; {command}")
        try:
            _await_login(channel, settings, known_hosts)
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
    argv = [
        "ssh",
        *options,
        *SAFE_OPTIONS,
        f"-oStrictHostKeyChecking={'accept-new' if accept_new else 'yes'}",
        f"-oConnectTimeout={settings.connect_seconds}",
        *host_arguments(settings.host),
        command,
    ]
    return _OpenSshChannel(argv, grace=1, env=without_prompts())


def _await_login(channel: ProcessChannel, settings: Settings, known_hosts: KnownHosts) -> None:
    """Reads up to the end of the marker and no further, since the command's output follows."""
    marker = f"{_LOGGED_IN}\n".encode()
    output = bytearray()
    channel.stream.settimeout(LOGIN_SECONDS)
    while not output.endswith(marker):
        byte = channel.recv(1)
        if not byte:
            channel.close()
            raise _explain(channel, output.decode(errors="replace"), settings, known_hosts)
        output += byte
        del output[:-STDERR_TAIL_BYTES]
    channel.stream.settimeout(None)


def _explain(
    channel: ProcessChannel, stdout: str, settings: Settings, known_hosts: KnownHosts
) -> HostError:
    stderr = channel.stderr_text().strip()
    if channel.exit_status != 255:
        return HostError(
            "the login did not reach a shell that runs commands",
            stdout=stdout.strip(),
            stderr=stderr,
            next="check that `ssh HOST true` returns at once, without asking anything",
        )
    if error := failures.before_login(stderr):
        return error
    if "exchange_identification" in stderr:
        return failures.proxy_failed(stderr)
    if re.search("REVOKED HOST KEY|revoked by file", stderr):
        return failures.revoked_key(_ask_fingerprint(settings))
    if "IDENTIFICATION HAS CHANGED" in stderr:
        return known_hosts.changed(_offered_fingerprint(stderr))
    if "host key is known" in stderr:
        return failures.unknown_key(_ask_fingerprint(settings))
    if re.search(r"Permission denied \(|Too many authentication failures", stderr):
        return failures.login_refused(
            "transport openssh never prompts: load your key with ssh-add, or log in first "
            "with a ControlMaster",
            user=settings.user,
            ssh=stderr,
        )
    return LoginCutShort("ssh failed", ssh=stderr, next="check that `ssh HOST true` works")


def _ask_fingerprint(settings: Settings) -> str:
    """ssh names a refused key only when debugging. This try also ends before the login."""
    probe = _start(settings, False, ["-oLogLevel=DEBUG1"], "true")
    probe.stream.settimeout(LOGIN_SECONDS)
    probe.recv(1)
    probe.close()
    found = re.search(r"Server host \w+: (\S+ [\w:+/]+)", probe.stderr_text())
    return found[1] if found else ""


def _offered_fingerprint(stderr: str) -> str:
    found = re.search(r"SHA256:[\w+/]+", stderr)
    return found[0] if found else ""


def _key_logging(settings: Settings, log: Path) -> list[str]:
    """Has ssh write down the certificate that it checks, where it can (OpenSSH 8.5 and later)."""
    if settings.get("knownhostscommand"):
        return []
    script = "'echo $1 $2 >\"$0\"'"
    option = f"-oKnownHostsCommand=/bin/sh -c {script} {quote_path(str(log))} %t %K"
    is_supported = run_tool(["ssh", "-G", "-T", option, *host_arguments(settings.host)])
    return [option] if is_supported.returncode == 0 else []


def _logged_keys(log: Path) -> list[str]:
    with suppress(FileNotFoundError, ValueError, UnsupportedAlgorithm):
        key = serialization.load_ssh_public_key(log.read_bytes().strip())  # unwraps a certificate
        encoding, form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        return [key.public_bytes(encoding, form).decode()]
    return []
