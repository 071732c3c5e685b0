"""Where a job runs. Every field is plain JSON, so that a job's record can hold it."""

from __future__ import annotations

from dataclasses import dataclass, field

LOCAL = "local"  # the name and the transport of the one host of a job without a cluster


@dataclass(frozen=True)
class Host:
    """One machine. What is None comes from the user's SSH configuration, or from the host."""

    name: str
    address: str | None = None
    port: int | None = None
    user: str | None = None
    identity_file: str | None = None
    known_hosts: str | None = None
    ssh_config: str | None = None
    peer_address: str | None = None
    slots: int | None = None
    python: str = "python3"
    data_dir: str | None = None
    work_dir: str = "/var/tmp"
    inputs: tuple[str, ...] = ()
    transport: str = "paramiko"

    @property
    def is_local(self) -> bool:
        return self.transport == LOCAL


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[Host, ...]
    shuffle: str = "auto"
    peer_auth: str = "existing"
    named_by: str = field(default="", compare=False)  # the -c or -H, for commands in messages
