"""Set-ups for the cases that need more than this machine's cores. None of this is timed."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import files
from pathlib import Path

import yaml

from benchmarks.delay import delayed
from tests.support.compose import WORKERS, DockerCluster
from tests.support.sshd import LoopbackCluster

Variables = Iterator[dict[str, str]]


def environment() -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "JOBS": str(Path(__file__).parent / "jobs"),
        # The program itself, since the command on the PATH is a Python script that starts it.
        "DUCKDB": str(max(files("duckdb-cli"), key=lambda file: file.size or 0).locate()),
    }


def variables_of(inventory: Path) -> dict[str, str]:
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
def loopback(
    data: Path,
    count: int = 3,
    slots: int = 1,
    copies: bool = False,
    trust: bool = True,
    round_trip: float = 0,
) -> Variables:
    """sshd servers with default algorithms. They share the cores, so each has few slots.

    The files are dealt out among them, or with `copies` each gets a copy of them all.
    """
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=data.parent)))
        options = {"KexAlgorithms": None}
        cluster = stack.enter_context(LoopbackCluster(root, count, trust, options))
        ports = {}
        for rank, server in enumerate(cluster.servers):
            (folder := server.data_dir / "in").mkdir()
            for number, path in enumerate(sorted(data.iterdir())):
                if copies:
                    shutil.copy(path, folder)
                elif number % count == rank:
                    (folder / path.name).hardlink_to(path)
            if round_trip:
                port = stack.enter_context(delayed(server.port, round_trip))
                ports[server.name] = {"port": port}
                with cluster.known_hosts.open("a") as file:
                    file.write(server.known_hosts_line.replace(f":{server.port} ", f":{port} "))
        yield variables_of(cluster.inventory(ports, slots=slots)) | {"DATA": str(cluster.root)}


@contextmanager
def containers(data: Path, megabits: float) -> Variables:
    workers = WORKERS[:4]
    with tempfile.TemporaryDirectory() as state, DockerCluster(state) as cluster:
        for number, path in enumerate(sorted(data.iterdir())):
            cluster.put(workers[number % len(workers)], f"in/{path.name}", path)
        cluster.cap_bandwidth(megabits)
        yield variables_of(cluster.inventory(workers))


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
