"""Copies to other workers with scp, over one reused connection per peer."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import TypedDict

from sshmr.worker.errors import Failure
from sshmr.worker.openssh import diagnose, parse_configuration, pauses, unattended_options
from sshmr.worker.runtime.context import Context

DROP_PATIENCE_SECONDS = 30  # longer than sshd's first ban, which looks like a MaxStartups drop
LOGIN_SECONDS = 60
STALL_SECONDS = 20
SLOWEST_BYTES_PER_SECOND = 200_000
SESSION_TRIES = 6
KEY_SUFFIX = ".key"
_DEFAULT_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
# Without these, ssh answers a refused session or a dead master with a login of its own. The
# master has used the user's configuration, which could only get in a session's way.
_MASTER_ONLY = ("-F", os.devnull, "-oControlMaster=no", "-oProxyCommand=false", "-oBatchMode=yes")


class Peer(TypedDict):
    label: str  # names its files; letters, digits and dashes only
    hostname: str
    port: int
    user: str
    host_keys: list[str]  # those that the coordinator verified
    identity_files: list[str]  # the coordinator's, which a shared home puts here too
    inbox: str


def _options(peer: Peer) -> list[str]:
    # Paths are relative to the folder of peers, since a socket's path has to be short.
    options = {
        "StrictHostKeyChecking": "yes",
        "GlobalKnownHostsFile": os.devnull,
        "UpdateHostKeys": "no",
        "VerifyHostKeyDNS": "no",
        "NoHostAuthenticationForLocalhost": "no",
        "CheckHostIP": "no",
        "ControlPersist": "no",
        "ConnectTimeout": "10",
        "ServerAliveInterval": "5",
        "ServerAliveCountMax": "3",
        "Compression": "no",
        "Port": str(peer["port"]),
        "User": f'"{peer["user"]}"',
        "HostKeyAlias": "peer",
        "UserKnownHostsFile": peer["label"] + ".hosts",
        "ControlPath": peer["label"],
    }
    return [f"-o{name}={value}" for name, value in options.items()]


def _identities(peer: Peer, job_key: str | None) -> list[str]:
    if job_key:
        path = peer["label"] + KEY_SUFFIX
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(job_key)
        return ["-oIdentitiesOnly=yes", "-i", path]
    if keys := [path for path in peer["identity_files"] if os.access(path, os.R_OK)]:
        # Naming any key turns the default ones off.
        keys += filter(os.path.exists, map(os.path.expanduser, _DEFAULT_KEYS))
    return [word for key in keys for word in ("-i", key)]


def _program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Failure(f"{name} is not installed", cause="no-scp")


def _failure(stderr: bytes) -> Failure:
    text = stderr.decode(errors="replace")
    noise = "Connection closed", "lost connection"
    telling = [line for line in text.strip().splitlines() if not line.endswith(noise)]
    return Failure((telling or ["the connection closed"])[-1], cause=diagnose(text) or "")


def connect_peer(context: Context, peer: Peer, job_key: str | None) -> None:
    """Logs in to the peer, reports progress once it has, and stays until it is cancelled."""
    os.chdir(context.workspace.path("peers"))
    _program("scp")  # or the login would be for nothing
    for stale in (peer["label"], peer["label"] + KEY_SUFFIX):  # from an earlier connection
        Path(stale).unlink(missing_ok=True)
    Path(peer["label"] + ".hosts").write_text("".join(f"peer {key}\n" for key in peer["host_keys"]))
    ssh = _program("ssh")
    arguments = [*_options(peer), *_identities(peer, job_key), "--", peer["hostname"]]
    configured = subprocess.run([ssh, "-G", *arguments], capture_output=True).stdout
    overruled = unattended_options(parse_configuration(configured.decode(errors="replace")))
    command = [ssh, "-M", "-N", *overruled, *arguments]
    began = time.monotonic()
    retries = pauses(patience=DROP_PATIENCE_SECONDS)
    while True:
        master = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
        while master.poll() is None and not os.path.exists(peer["label"]):
            if time.monotonic() - began > LOGIN_SECONDS:
                raise Failure("the login timed out", cause="unreachable")
            time.sleep(0.02)
        if master.poll() is None:
            context.tell(0)
            master.communicate()
            return
        failure = _failure(master.communicate()[1])
        # Only a drop before the login is tried again: failed logins get the address banned.
        pause = next(retries, None) if failure.details["cause"] in ("dropped", "silent") else None
        if pause is None:
            raise failure
        time.sleep(pause)


def copy_to_peer(
    context: Context, peer: Peer, name: str, flags: list[str] | None, legacy: bool
) -> list[str]:
    """Sends a file of the outbox. The receiver's check, not scp's status, says that it arrived.

    Returns the `flags` that worked, for the next copy. `legacy` rules out the sftp protocol.
    """
    os.chdir(context.workspace.path("peers"))
    path = f"../outbox/{name}"
    host = f"[{peer['hostname']}]" if ":" in peer["hostname"] else peer["hostname"]
    ssh, options = _program("ssh"), [*_MASTER_ONLY, *_options(peer)]
    patience = STALL_SECONDS + os.path.getsize(path) / SLOWEST_BYTES_PER_SECOND

    def scp(chosen: list[str]) -> subprocess.CompletedProcess[bytes]:
        operands = ["--", path, f"{host}:{peer['inbox']}/"]
        return _session([_program("scp"), *chosen, "-S", ssh, *options, *operands], patience)

    if flags is not None:
        copy = scp(flags)
    elif legacy or (copy := scp(flags := [])).returncode:
        # Over a master, scp does not say that a peer has no sftp, so any failure leads here. The
        # old protocol would wait for ever on a greeting that lacks its newline.
        greet = [ssh, "-T", *options, "--", peer["hostname"], "true"]
        if _session(greet, STALL_SECONDS).stdout:
            raise Failure("the login prints", cause="noisy")
        copy = scp(flags := ["-O"])
        if b"usage: scp" in copy.stderr:  # before OpenSSH 8.7 there is no other protocol
            copy = scp(flags := [])
    if copy.returncode:
        raise _failure(copy.stderr)
    return flags or []


def _session(command: list[str], patience: float) -> subprocess.CompletedProcess[bytes]:
    for pause in itertools.islice(pauses(0.05), SESSION_TRIES):
        try:
            done = subprocess.run(command, input=b"", capture_output=True, timeout=patience)
        except subprocess.TimeoutExpired:
            raise Failure("scp stalled") from None
        if b"Session open refused" not in done.stderr:
            break
        time.sleep(pause)  # under MaxSessions 1, the last one may still be closing
    return done
