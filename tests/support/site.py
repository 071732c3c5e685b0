"""Runs the real command line against this machine or a loopback cluster, as a user would."""

import glob
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "examples"
SSHMR = [sys.executable, "-m", "sshmr"]


def real_data(name):
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("the public data sets are absent")
    return path


def wait_for(condition, what, seconds=60):
    """Returns the condition's first true value. The deadline only keeps a failure from hanging."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {what}"
        time.sleep(min(0.02 + waited / 50, 0.1))
    return value


def user_environment():
    env = dict(os.environ)
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling anew would double each start
    return env


class Outcome:
    def __init__(self, status, stdout, stderr):
        self.status = status
        self.stdout = stdout
        self.stderr = stderr.decode()
        assert "Traceback (most recent call last):\n  File" not in self.stderr, self.stderr

    @property
    def lines(self):
        return self.stdout.decode(errors="surrogateescape").split("\n")[:-1]

    @property
    def table(self):
        """The output as a dict, in which no key may appear twice."""
        pairs = [line.rsplit("\t", 1) for line in self.lines]
        assert len(dict(pairs)) == len(pairs), "a key is in two groups"
        return dict(pairs)


class Site:
    """Where jobs run. With no cluster that is this machine, and each "host" is a folder."""

    fork_servers = None  # pytest's sessions have them, and the benchmarks do not

    def __init__(self, root, cluster=None, **settings):
        self.root = root
        self.cluster = cluster
        self.folder = root / "user"  # the current folder of each command
        self.scratch = root / "scratch"
        for folder in (self.folder, self.scratch):
            folder.mkdir(parents=True)
        self.env = {
            **user_environment(),
            "XDG_STATE_HOME": str(root / "state"),
            "TMPDIR": str(self.scratch),
        }
        self.inventory = None
        self._spawned = []
        self.configure(**settings)

    def configure(self, per_host=None, **settings):
        """Writes the inventory anew. See LoopbackCluster.inventory."""
        if self.cluster:
            self.inventory = self.cluster.inventory(per_host, **{"slots": 2, **settings})

    def data_dir(self, host):
        return self.cluster.servers[host].data_dir if self.cluster else self.folder

    def put(self, host, name, content):
        """Gives one host a file that `-i in` finds."""
        folder = self.data_dir(host) / "in" / ("" if self.cluster else str(host))
        return self.write(folder / name, content)

    def write(self, name, content):
        """Writes a file on the coordinator."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def spawn(self, *arguments, **popen):
        """Starts any sshmr command. `run` and `check` get the inventory."""
        if self.inventory and arguments[0] in ("run", "check", "streaming"):
            arguments = (*arguments, "-c", self.inventory)
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        words, is_usual = list(map(str, arguments)), popen in ({}, {"stdin": subprocess.PIPE})
        if is_usual and self.fork_servers and self.fork_servers.suit(self.env):
            process = self.fork_servers.start(words, self.folder, self.env, "stdin" in popen)
        else:
            command, options = [*SSHMR, *words], streams | popen
            process = subprocess.Popen(command, cwd=self.folder, env=self.env, **options)
        self._spawned.append(process)
        return process

    def stop(self):
        """Ends the commands that a failed test left running."""
        for process in self._spawned:
            process.kill()
            process.wait()

    def finish(self, process, status=0, stdin=None):
        try:
            stdout, stderr = process.communicate(stdin, timeout=240)
        finally:
            process.kill()
        outcome = Outcome(process.returncode, stdout, stderr)
        assert status in (None, outcome.status), f"status {outcome.status}:\n{outcome.stderr}"
        return outcome

    def sshmr(self, *arguments, status=0, stdin=None):
        pipe = {} if stdin is None else {"stdin": subprocess.PIPE}
        return self.finish(self.spawn(*arguments, **pipe), status, stdin)

    def run(self, *arguments, status=0, stdin=None):
        """Runs a job. One that finishes must leave the hosts as they were."""
        outcome = self.sshmr("run", *arguments, status=status, stdin=stdin)
        if outcome.status == 0 and "--keep-remote" not in arguments:
            job = self.record().name
            assert [path for path in self.leftovers() if job in path.name] == []
            wait_for(lambda: not self.processes(), "the job's processes to end", 10)
        return outcome

    def send_duckdb(self, hosts):
        """Without it, a small query would be computed on this machine."""
        if hosts:
            self.sshmr(
                "sql",
                "-c",
                self.inventory,
                "-H",
                ",".join(hosts),
                "--incremental",
                "from (values (1))",
            )

    def record(self):
        """The folder of the latest job's record."""
        requests = (self.root / "state" / "sshmr" / "jobs").glob("*/job.json")
        return max(requests, key=lambda path: path.stat().st_mtime_ns).parent

    def manifest(self):
        return json.loads((self.record() / "manifest.json").read_text())

    def history(self, kind):
        lines = (self.record() / "history").read_text().split("\n")
        return [entry for entry in map(json.loads, filter(None, lines)) if entry["type"] == kind]

    def work_dirs(self):
        return [s.work_dir for s in self.cluster.servers] if self.cluster else [self.scratch]

    def leftovers(self):
        return [path for folder in self.work_dirs() for path in folder.iterdir()]

    def processes(self, server=None):
        """The ids of this site's workers and of everything that they started."""
        servers = [server] if server else self.cluster.servers if self.cluster else []
        homes = [f"HOME={each.home}\0" for each in servers]
        marks = [mark.encode() for mark in homes or [f"XDG_STATE_HOME={self.root}/state\0"]]
        found = []
        for pid in glob.glob("[0-9]*", root_dir="/proc"):
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                environment = file.read()
                if b"PYTHONCOERCECLOCALE=0" in environment and any(m in environment for m in marks):
                    found.append(int(pid))
        return found
