"""Copies to other workers with scp, over one reused connection per peer."""

from __future__ import annotations

import os
import random
import shutil
import subprocess
import time
from typing import TypedDict

from sshmr.worker.context import Context
from sshmr.worker.failures import Failure
from sshmr.worker.protocol import Json

DROP_PATIENCE_SECONDS = 30  # longer than sshd's first ban, which looks like a MaxStartups drop
SLOWEST_BYTES_PER_SECOND = 200_000
_DEFAULT_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_OPTIONS = {
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "GlobalKnownHostsFile": os.devnull,
    "UpdateHostKeys": "no",
    "VerifyHostKeyDNS": "no",
    "NoHostAuthenticationForLocalhost": "no",
    "CheckHostIP": "no",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ClearAllForwardings": "yes",
    "PermitLocalCommand": "no",
    "ControlPersist": "no",
    "ConnectTimeout": "10",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "3",
    "Compression": "no",
    "Ciphers": "aes128-gcm@openssh.com,aes256-gcm@openssh.com,chacha20-poly1305@openssh.com,"
    "aes128-ctr,aes256-ctr",
}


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
        **_OPTIONS,
        "Port": str(peer["port"]),
        "User": f'"{peer["user"]}"',
        "HostKeyAlias": "peer",
        "UserKnownHostsFile": peer["label"] + ".keys",
        "ControlPath": peer["label"],
    }
    arguments = [f"-o{name}={value}" for name, value in options.items()]
    if keys := [path for path in peer["identity_files"] if os.access(path, os.R_OK)]:
        # Naming any key turns the default ones off.
        keys += filter(os.path.exists, map(os.path.expanduser, _DEFAULT_KEYS))
    return arguments + [word for key in keys for word in ("-i", key)]


def _program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Failure(f"{name} is not installed")


def _last_line(stderr: bytes) -> str:
    lines = stderr.decode(errors="replace").strip().splitlines()
    telling = [line for line in lines if not line.startswith(("scp: Connection closed", "lost c"))]
    return (telling or ["the connection closed"])[-1]


def connect_peer(context: Context, peer: Peer) -> Json:
    """Reports progress once the connection is open, and keeps it until cancelled."""
    os.chdir(context.workspace.path("peers"))
    with open(peer["label"] + ".keys", "w") as known_hosts:
        known_hosts.writelines(f"peer {key}\n" for key in peer["host_keys"])
    command = [_program("ssh"), "-M", "-N", *_options(peer), "--", peer["hostname"]]
    deadline = time.monotonic() + DROP_PATIENCE_SECONDS
    pause = 0.1
    while True:
        master = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
        while master.poll() is None and not os.path.exists(peer["label"]):
            time.sleep(0.01)
        if master.poll() is None:
            context.tell({"connected": True})
            master.communicate()
            return {}
        stderr = master.communicate()[1]
        # Only a drop before the login is tried again: failed logins get the address banned.
        if b"_exchange_identification" not in stderr or time.monotonic() > deadline:
            raise Failure(_last_line(stderr))
        time.sleep(random.uniform(pause, 2 * pause))
        pause = min(2 * pause, 2)


def copy_to_peer(context: Context, peer: Peer, name: str, legacy: bool) -> Json:
    """Sends a bundle. The receiver's check, and not scp's status, says that it arrived."""
    os.chdir(context.workspace.path("peers"))
    path = f"../outbox/{name}"
    host = f"[{peer['hostname']}]" if ":" in peer["hostname"] else peer["hostname"]
    command = [_program("scp"), "-S", _program("ssh"), "-oControlMaster=no", *_options(peer)]
    operands = ["--", path, f"{host}:{peer['inbox']}/"]
    patience = 20 + os.path.getsize(path) / SLOWEST_BYTES_PER_SECOND

    def scp(*flags: str) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(
                [*command, *flags, *operands],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=patience,
            )
        except subprocess.TimeoutExpired:
            raise Failure("scp stalled") from None

    copy = scp("-O") if legacy else scp()
    if copy.returncode and not legacy and b"subsystem request failed" in copy.stderr:
        copy, legacy = scp("-O"), True  # the peer has no sftp
    if copy.returncode:
        raise Failure(_last_line(copy.stderr))
    return {"legacy": legacy}
