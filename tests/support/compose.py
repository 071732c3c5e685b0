"""The cluster of docker/compose.yaml, and the things that a test can do to it."""

import os
import subprocess
import uuid
from functools import cache
from pathlib import Path

import yaml

from tests.support.tiers import require

DOCKER_DIR = Path(__file__).parents[2] / "docker"
WORKERS = ("worker1", "worker2", "worker3", "worker4")
SMALL_DISK = "/small"  # an 8 MiB tmpfs on every worker
CPU_PERIOD = 100_000


def run(*command, input=b"", **options):
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, **options)
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace")
        raise AssertionError(f"{command} exited with {done.returncode}:\n{said}")
    return done.stdout.decode()


@cache
def engine_answers():
    try:
        run("docker", "version", timeout=30)
        run("docker", "compose", "version", timeout=30)
    except (AssertionError, OSError, subprocess.TimeoutExpired):
        return False
    return True


def require_engine():
    require("docker", engine_answers(), "start Docker with Compose 2, or use .ci/with-docker")


@cache
def build_image():
    run("docker", "compose", "build", cwd=DOCKER_DIR)


class DockerCluster:
    """Four new containers with empty data folders, which can log in to each other."""

    workers = WORKERS

    def __init__(self, state):
        from testcontainers.compose import DockerCompose

        self.state = Path(state)
        self._project = f"sshmr-test-{uuid.uuid4().hex[:8]}"
        self._paused = set()
        env_file = self.state / "compose.env"
        env_file.write_text(f"COMPOSE_PROJECT_NAME={self._project}\n")
        self._compose = DockerCompose(DOCKER_DIR, "compose.yaml", env_file=str(env_file))

    def __enter__(self):
        build_image()
        try:
            self._compose.start()
            self._containers = {each.Service: each.ID for each in self._compose.get_containers()}
            self.set_trust(True)
        except BaseException:
            self._compose.stop()
            raise
        return self

    def __exit__(self, *_):
        for worker in list(self._paused):
            self.unpause(worker)
        self._compose.stop()

    def inventory(self, workers=WORKERS, *, per_host=None, **settings):
        """Writes an inventory and returns its path.

        For example: `inventory(shuffle="relay", per_host={"worker2": {"work_dir": SMALL_DISK}})`.
        """
        inventory = self._read_inventory() | settings
        inventory["hosts"] = [
            host | (per_host or {}).get(host["name"], {})
            for host in inventory["hosts"]
            if host["name"] in workers
        ]
        path = self.state / f"cluster-{uuid.uuid4().hex[:8]}.yaml"
        path.write_text(yaml.safe_dump(inventory))
        return path

    def ssh_command(self, worker):
        """The start of a plain `ssh` command line that logs in to a worker."""
        (host,) = (host for host in self._read_inventory()["hosts"] if host["name"] == worker)
        return [
            *("ssh", "-F", str(self.state / "ssh_config"), "-i", str(self.state / "id_ed25519")),
            *("-o", f"UserKnownHostsFile={self.state / 'known_hosts'}"),
            *("-o", "GlobalKnownHostsFile=/dev/null", "-o", "IdentitiesOnly=yes"),
            *("-o", "BatchMode=yes", "-o", "IdentityAgent=none"),
            *("-p", str(host["port"]), f"worker@{host['address']}"),
        ]

    def shell(self, worker, script, *arguments, input=b"", user="worker"):
        """Runs a script through Docker, so also while the network is cut; returns its stdout."""
        docker_exec = ("docker", "exec", "--interactive", "--user", user, self._containers[worker])
        return run(*docker_exec, "sh", "-c", script, "sh", *arguments, input=input)

    def put(self, worker, name, content):
        """Writes bytes, text or a Path's content to a file under the worker's data folder."""
        if isinstance(content, Path):
            content = content.read_bytes()
        elif isinstance(content, str):
            content = content.encode()
        self.shell(worker, 'mkdir -p "${1%/*}" && cat >"$1"', f"/data/{name}", input=content)

    def set_trust(self, trusted):
        """Whether the workers accept each other's keys. Rewrites their authorized_keys."""
        names = {"COMPOSE_PROJECT_NAME": self._project, "SSHMR_CLUSTER_STATE": str(self.state)}
        flags = [] if trusted else ["--no-trust"]
        run(DOCKER_DIR / "cluster", "connect", *flags, env=os.environ | names)

    def isolate_workers(self, workers=WORKERS, *, silently=False):
        """Cuts these workers off from each other: connections fail at once, or hang."""
        addresses = {worker: self.shell(worker, "hostname -i").split()[0] for worker in workers}
        action = "sport 22 blackhole" if silently else "prohibit"
        for worker in workers:
            peers = (address for peer, address in addresses.items() if peer != worker)
            self._configure_network(worker, *(f"ip rule add to {to} {action}" for to in peers))

    def remove_routes_out(self):
        """Leaves each worker its own network alone, over which the coordinator logs in."""
        for worker in WORKERS:
            self._configure_network(worker, "ip route del default")

    def disconnect(self, worker):
        """Drops all that the worker sends. As with a pulled cable, no connection is reset."""
        self._configure_network(worker, "ip rule add priority 1 blackhole")

    def reconnect(self, worker):
        self._configure_network(worker, "ip rule delete priority 1")

    def pause(self, worker):
        run("docker", "pause", self._containers[worker])
        self._paused.add(worker)

    def unpause(self, worker):
        run("docker", "unpause", self._containers[worker])
        self._paused.remove(worker)

    def cap_cpu(self, cores=0.4, workers=WORKERS):
        limit = (f"--cpu-period={CPU_PERIOD}", f"--cpu-quota={round(cores * CPU_PERIOD)}")
        run("docker", "update", *limit, *(self._containers[worker] for worker in workers))

    def cap_bandwidth(self, megabits=100, workers=WORKERS):
        """Caps each worker's link in both directions. Once per worker."""
        bucket = f"root tbf rate {megabits}mbit burst 128k latency 50ms"
        for worker in workers:
            self._configure_network(
                worker,
                f"tc qdisc add dev eth0 {bucket}",
                # Linux shapes only what a device sends, so arrivals go through a second one.
                "ip link add name inbound up type ifb",
                f"tc qdisc add dev inbound {bucket}",
                "tc qdisc add dev eth0 ingress",
                "tc filter add dev eth0 ingress u32 match u32 0 0"
                " action mirred egress redirect dev inbound",
            )

    def _configure_network(self, worker, *commands):
        container = self._containers[worker]
        if self.shell(worker, "command -v tc || true", user="root"):
            enter = ("docker", "exec", container)
        else:  # a base image without iproute2: use this machine's, which takes root
            pid = run("docker", "inspect", "--format={{.State.Pid}}", container).strip()
            enter = ("nsenter", "--net", "--target", pid)
        run(*enter, "sh", "-ec", "\n".join(commands))

    def _read_inventory(self):
        return yaml.safe_load((self.state / "cluster.yaml").read_text())
