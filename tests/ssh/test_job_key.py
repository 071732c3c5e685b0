"""What the job key can and cannot do on a real sshd, and that it leaves no trace."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sshmr.coordinator.client import Client
from sshmr.coordinator.concurrency import Background
from sshmr.coordinator.fleet import Fleet
from sshmr.coordinator.nodes import on_each
from sshmr.coordinator.shuffle.routes import JOB_KEY_REFUSED, Routes
from sshmr.inventory import load_inventory
from sshmr.job.options import Job
from sshmr.store.record import JobRecord, JobRequest
from tests.support.shuffles import HeldJob, count_words, deal_words
from tests.support.site import wait_for
from tests.support.sshd import USER

JOB_KEY = {"peer_auth": "job-key", "shuffle": "direct"}


@pytest.fixture
def site(make_site):
    return make_site(2, JOB_KEY, trust=False)


def homes(site):
    """Every file and folder in the homes, with its mode and content."""
    paths = (path for server in site.cluster.servers for path in server.home.rglob("*"))
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


class KeyHolder:
    """Has the key that node1 was given, and uses it on node2."""

    def __init__(self, site):
        source, self.target = site.cluster.servers
        (key,) = source.work_dir.glob("*/peers/*.key")
        assert key.stat().st_mode & 0o077 == 0
        self.options = [
            *("-F", site.cluster.ssh_config, "-i", shutil.copy(key, site.root / "key")),
            *("-oBatchMode=yes", f"-oPort={self.target.port}", f"-oUser={USER}"),
        ]
        (self.inbox,) = self.target.work_dir.glob("*/inbox")

    def run(self, program, *arguments, stdin=b""):
        command = [program, *self.options, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=60)

    def ssh(self, command, stdin=b""):
        return self.run("ssh", "127.0.0.1", command, stdin=stdin)

    def send(self, name, folder=None):
        """By scp's own protocol, which lets a test choose names that scp would not send."""
        return self.ssh(f"scp -t {folder or self.inbox}/", f"C0644 2 {name}\nhi\0".encode())


def test_the_key_writes_to_the_inbox_and_does_nothing_else(site, tmp_path):
    counts, before = deal_words(site), homes(site)
    job = HeldJob(site)
    wait_for(job.is_held, "the shuffle")
    holder = KeyHolder(site)
    inbox, data = holder.inbox, holder.target.data_dir

    assert holder.send("allowed").returncode == 0
    assert (inbox / "allowed").read_text() == "hi"

    touch, secret = f"touch {tmp_path}/escaped", data / "in" / "words"
    for command in (touch, f"scp -t {inbox}/; {touch}", f"scp -t /$({touch})/inbox/", ""):
        assert holder.ssh(command).returncode == 1
    for command in (f"cat {secret}", f"scp -f {secret}", f"scp -f {inbox}/allowed"):
        assert holder.ssh(command, b"\0\0\0").stdout == b""
    for protocol in (["-O"], []):
        assert holder.run("scp", *protocol, f"127.0.0.1:{secret}", tmp_path / "escaped").returncode
        assert holder.run("scp", *protocol, secret, f"127.0.0.1:{data}/escaped").returncode
    forwarded = holder.run("ssh", "-W", f"127.0.0.1:{holder.target.port}", "127.0.0.1")
    assert b"administratively prohibited" in forwarded.stderr

    # Folders that look like the job's: another job's, a link, and one that a task made.
    lookalike = data / "sshmr-20270101-other-1"
    nested = inbox.parent / "tasks" / "mine"
    for folder in (lookalike, nested):
        site.write(folder / "peers" / "admitting", "")
        (folder / "inbox").mkdir()
    (data / inbox.parent.name).symlink_to(lookalike)
    for folder in (lookalike, nested, data / inbox.parent.name):
        assert holder.send("escaped", folder / "inbox").returncode == 1
    assert holder.send("escaped", inbox / ".." / "files").returncode == 1
    for name in ("../escaped", f"{data}/escaped"):
        assert holder.send(name).returncode
    assert holder.ssh(f"scp -t {inbox}/", b"D0755 0 escaped\nE\n").returncode
    assert list(tmp_path.rglob("escaped")) == []

    assert job.finish() == counts
    assert b"Permission denied" in holder.send("late").stderr
    assert (homes(site), site.leftovers()) == (before, [])


def test_the_key_goes_after_a_failure_after_ctrl_c_and_by_clean(site, tmp_path_factory):
    deal_words(site)
    before = homes(site)
    site.run("-i", "in", "--reducer", "false", "--retries", 0, status=1)
    assert site.cluster.servers[1].logged("Accepted publickey") == 2
    assert homes(site) == before
    site.sshmr("clean")

    job = HeldJob(site, "interrupted")
    wait_for(job.is_held, "the shuffle")
    holder, control = KeyHolder(site), tmp_path_factory.mktemp("cm") / "s"
    holder.options.append(f"-oControlPath={control}")
    with subprocess.Popen(["ssh", *holder.options, "-MN", "127.0.0.1"]) as master:
        try:
            wait_for(control.exists, "the login")
            assert holder.send("early").returncode == 0
            job.process.send_signal(signal.SIGINT)
            site.finish(job.process, 130)
            assert homes(site) == before
            # The folder stays for a resume, but is closed even to a connection that is open.
            assert (holder.send("late").returncode, holder.inbox.exists()) == (1, True)
        finally:
            master.kill()  # an idle master has been seen to outlive SIGTERM
    assert [key for folder in site.work_dirs() for key in folder.rglob("*.key")] == []

    job = HeldJob(site, "killed")
    wait_for(job.is_held, "the shuffle")
    job.process.kill()
    site.finish(job.process, None)
    assert homes(site) != before
    site.sshmr("clean")
    assert (homes(site), site.leftovers()) == (before, [])


def test_sshd_with_its_own_file_of_keys_and_homes_without_one(site):
    for server in site.cluster.servers:
        server.authorized_keys = server.authorized_keys.rename(server.root / "central_keys")
        server.restart()
    before = homes(site)
    site.configure(peer_auth="job-key")
    assert set(count_words(site).values()) == {JOB_KEY_REFUSED.reason}
    assert homes(site) == before


def test_the_key_expires_whatever_the_users_zone_and_is_renewed_for_a_late_login(
    make_site, monkeypatch
):
    site = make_site(3, JOB_KEY, trust=False)
    target = site.cluster.servers[2]
    target.options["SetEnv"] = f"HOME={target.home} PATH={target.bin_dir}:/usr/bin TZ=WEST+12"
    target.restart()
    client = Client(load_inventory(site.inventory))
    record = JobRecord(site.root / "20270101-abc")
    record.request = JobRequest(1, 0, Job(), client.cluster, "")
    fleet = Fleet(client, record)
    first, second, third = nodes = fleet.nodes.values()

    async def log_in(routes, source):
        route = routes.between(source, third)
        await route.settled.wait()
        return route.failure

    async def long_job():
        background = Background()
        try:
            await on_each(nodes, fleet.attach)
            routes = Routes(background, fleet.cluster)
            with monkeypatch.context() as long_ago:
                long_ago.setattr("sshmr.coordinator.shuffle.routes.LIFETIME_SECONDS", -2 * 3600)
                assert await log_in(routes, first) == JOB_KEY_REFUSED
            monkeypatch.setattr("sshmr.coordinator.shuffle.routes.RENEWAL_SECONDS", 0)
            assert await log_in(routes, second) is None
            assert jobs_in(target.authorized_keys) == [b"20270101"]
        finally:
            await background.stop()

    with client:
        fleet.run(long_job)


EDIT = """
import sys, types
from sshmr.worker.shuffle import job_key
from sshmr.worker.runtime.workspace import Workspace

workspace = Workspace(sys.argv[1], "job")
workspace.open()
for step in sys.argv[2:]:
    context = types.SimpleNamespace(job={"id": step[1:]}, workspace=workspace)
    if step[0] == "-":
        job_key.revoke(context)
    else:
        job_key.admit(context, f"ssh-ed25519 {step[1:]}", {"+": 60, "~": -3 * 86400}[step[0]])
"""


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home" / ".ssh" / "authorized_keys"


def edit(keys, *steps):
    """+JOB admits, ~JOB does so long ago, and -JOB revokes. Returns stderr."""
    home = keys.parents[1]
    command = [sys.executable, "-c", EDIT, home.parent / f"work{time.monotonic_ns()}", *steps]
    env = {**os.environ, "HOME": str(home)}
    return subprocess.run(command, env=env, capture_output=True, text=True).stderr


def jobs_in(keys):
    return sorted(re.findall(rb"sshmr-job-(\w+)", keys.read_bytes()))


@pytest.mark.parametrize("content", [b"", b"no newline", b"a\r\n\n# \xff sshmr-job-a\n"])
def test_the_rest_of_the_file_stays_byte_for_byte(keys, content):
    keys.parent.mkdir()
    real = keys.parents[1] / "dotfile"
    real.write_bytes(content)
    real.chmod(0o640)
    keys.symlink_to(real)
    assert edit(keys, "~old", "+a", "+ab", "+a", "-a") == ""
    line, rest = keys.read_bytes().split(b"\n", 1)
    assert (line.endswith(b" sshmr-job-ab"), rest) == (True, content)
    real.write_bytes(real.read_bytes() + b"added meanwhile")
    assert edit(keys, "-ab") == ""
    assert (keys.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert real.read_bytes() == content + b"added meanwhile"


def test_what_was_missing_is_missing_again_whichever_job_leaves_last(keys):
    assert edit(keys, "+a", "+b", "-a") == ""
    assert (jobs_in(keys), keys.stat().st_mode & 0o777) == ([b"b"], 0o600)
    assert edit(keys, "-b") == ""
    assert list(keys.parents[1].iterdir()) == []
    keys.parent.mkdir()
    assert edit(keys, "+a", "+b", "-b", "-a") == ""
    assert list(keys.parents[1].rglob("*")) == [keys.parent]


def test_edits_at_once_lose_nothing(keys):
    def churn(job):
        return edit(keys, *[f"+{job}", f"-{job}"] * 15, f"+{job}")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(churn, "abcd")) == [""] * 4
    assert jobs_in(keys) == [b"a", b"b", b"c", b"d"]


def test_a_read_only_file_is_left_alone(keys):
    keys.parent.mkdir()
    keys.write_text("mine\n")
    keys.chmod(0o400)
    assert "cannot edit ~/.ssh/authorized_keys" in edit(keys, "+a")
    assert edit(keys, "-a") == ""
    assert (keys.read_text(), list(keys.parent.iterdir())) == ("mine\n", [keys])
