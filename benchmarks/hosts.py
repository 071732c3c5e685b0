"""Set-ups for the cases that need more than this machine's cores. None of this is timed."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.compose import WORKERS, DockerCluster
from tests.support.sshd import LoopbackCluster

Variables = Iterator[dict[str, str]]


def environment() -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "JOBS": str(Path(__file__).parent / "jobs"),
    }


def _variables(inventory: Path) -> dict[str, str]:
    """The inventory, and the same hosts for plain ssh."""
    content = yaml.safe_load(inventory.read_text())
    hosts = [content.get("defaults", {}) | host for host in content["hosts"]]
    config = inventory.with_name("plain_ssh_config")
    config.write_text(
        "".join(
            f"Host {host['name']}\n HostName {host['address']}\n Port {host['port']}\n"
            f" User {host['user']}\n IdentityFile {config.parent / host['identity_file']}\n"
            f" UserKnownHostsFile {config.parent / host['known_hosts']}\n"
            " GlobalKnownHostsFile /dev/null\n IdentityAgent none\n UpdateHostKeys no\n"
            for host in hosts
        )
    )
    names = " ".join(host["name"] for host in hosts)
    return {"CLUSTER": str(inventory), "SSH_CONFIG": str(config), "HOSTS": names}


@contextmanager
def loopback(data: Path) -> Variables:
    """Three sshd servers with default algorithms. They share the cores, so each has one slot."""
    with (
        tempfile.TemporaryDirectory(dir=data.parent) as root,
        LoopbackCluster(Path(root), 3, sshd_options={"KexAlgorithms": None}) as cluster,
    ):
        for number, path in enumerate(sorted(data.iterdir())):
            (folder := cluster.servers[number % 3].data_dir / "in").mkdir(exist_ok=True)
            (folder / path.name).hardlink_to(path)
        yield _variables(cluster.inventory(slots=1, shuffle="direct"))


@contextmanager
def containers(data: Path, count: float = 4, cores: float = 0, megabits: float = 0) -> Variables:
    workers = WORKERS[: int(count)]
    with tempfile.TemporaryDirectory() as state, DockerCluster(state) as cluster:
        for number, path in enumerate(sorted(data.iterdir())):
            cluster.put(workers[number % len(workers)], f"in/{path.name}", path)
        if cores:
            cluster.cap_cpu(cores)
        if megabits:
            cluster.cap_bandwidth(megabits)
        yield _variables(cluster.inventory(workers, shuffle="direct"))


@contextmanager
def one_new_file(data: Path, earlier_run: str = "true") -> Variables:
    """The input as 17 files, of which the earlier run, if there is one, has seen 16."""
    with tempfile.TemporaryDirectory(dir=data.parent) as root:
        variables = {"FILES": f"{root}/files", "TMPDIR": root}
        script = f"""cat "$1"/* >all; mkdir files; split -d -n l/17 all files/; rm all
            mv files/16 .; {earlier_run} --quiet >/dev/null; mv 16 files; sync"""
        env = environment() | variables
        subprocess.run(["bash", "-ec", script, "bash", data], cwd=root, env=env, check=True)
        yield variables
