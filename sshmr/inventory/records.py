"""Hosts and clusters. Every field is plain JSON, so that a job's record can hold it."""

from dataclasses import dataclass, field, replace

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
    transport: str = "auto"
    gpus: tuple[int, ...] | None = None  # by nvidia-smi's numbers
    ram: int | None = None

    @property
    def destination(self) -> str:
        return self.address or self.name

    @property
    def is_local(self) -> bool:
        return self.transport == LOCAL


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[Host, ...]
    shuffle: str = "auto"
    peer_auth: str = "existing"
    named_by: str = field(default="", compare=False)  # the -c or -H, for commands in messages
    version: str = field(default="", compare=False)  # a digest of the whole inventory

    def reached_as_in(self, newer: "Cluster") -> "Cluster | None":
        """Returns these hosts with the logins of their namesakes, or None if they have none."""
        namesakes = {host.name: host for host in newer.hosts}
        if not any(host.name in namesakes and not host.is_local for host in self.hosts):
            return None
        # A job's plan and data depend on these.
        fixed = ("slots", "data_dir", "work_dir", "inputs")
        hosts = tuple(
            replace(namesakes.get(host.name, host), **{key: getattr(host, key) for key in fixed})
            for host in self.hosts
        )
        # A job key's line may still have to be removed.
        peer_auth = "job-key" if self.peer_auth == "job-key" else newer.peer_auth
        return replace(newer, hosts=hosts, peer_auth=peer_auth)
