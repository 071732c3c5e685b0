"""Faults that need real hosts: a frozen one, a pulled cable, and a disk that fills."""

import pytest

from tests.faults.gates import GATE, JOB, SCP, STAGES, answer, history, make_files
from tests.support.compose import SMALL_DISK
from tests.support.site import Site, wait_for

# Few words repeat, or a part would fit in the room that the copy of its reducer's input sets free.
FILES = make_files(words=50_000)
WORKERS = ("worker1", "worker2", "worker3")


class Containers:
    """Workers with gates, and with two of the files each."""

    def __init__(self, cluster, site):
        self.cluster, self.site = cluster, site
        scripts = {"gate": GATE.format(folder="/tmp"), "scp": SCP.format(scp="/usr/bin/scp")}
        for index, worker in enumerate(WORKERS):
            for name, text in scripts.items():
                install = 'cat >"$1" && chmod 755 "$1"'
                path = f"/usr/local/bin/{name}"
                cluster.shell(worker, install, path, input=text.encode(), user="root")
            own = list(FILES.values())[index :: len(WORKERS)]
            cluster.put(worker, "own/words", "".join(own))

    def start(self, *options, **settings):
        self.site.inventory = self.cluster.inventory(WORKERS, shuffle="direct", **settings)
        return self.site.spawn("run", *JOB, "--slots", 1, *options)

    def close(self, worker, *stages):
        self.cluster.shell(worker, "for s; do touch /tmp/closed-$s; : >/tmp/held-$s; done", *stages)

    def open(self, worker, stage):
        self.cluster.shell(worker, "rm /tmp/closed-$1", stage)

    def wait(self, worker, stage):
        poll = "until [ -s /tmp/held-$1 ]; do sleep 0.1; done"
        self.cluster.shell(worker, 'timeout 90 sh -c "$2" sh "$1"', stage, poll)

    def finish(self, job):
        assert sorted(self.site.finish(job).lines) == answer(FILES)
        left = f"ls -d /var/tmp/sshmr* {SMALL_DISK}/sshmr* 2>/dev/null; pgrep 'python|gate'; true"
        for worker in WORKERS:
            wait_for(lambda w=worker: not self.cluster.shell(w, left), f"{worker} to be clean", 10)


@pytest.fixture
def containers(docker_cluster, tmp_path):
    return Containers(docker_cluster, Site(tmp_path))


def test_paused_and_disconnected_hosts_come_back_in_every_stage(containers):
    cluster, site = containers.cluster, containers.site
    victims = paused, cut = WORKERS[1:]
    for worker in victims:
        containers.close(worker, *STAGES)
    job = containers.start("-i", "own", "--retries", 0)

    def outages():
        return min(len(history(site, "host", host=worker, state="down")) for worker in victims)

    for earlier, stage in enumerate(STAGES):
        for worker in victims:
            containers.wait(worker, stage)
        cluster.pause(paused)
        cluster.disconnect(cut)
        containers.open(cut, stage)  # its old worker goes on, and nobody hears of it
        wait_for(lambda n=earlier: outages() > n, "the heartbeats to be missed")
        cluster.unpause(paused)
        containers.open(paused, stage)
        cluster.reconnect(cut)
    containers.finish(job)
    assert site.manifest()["lost_hosts"] == []
    assert len(history(site, "attempt", stage=0, outcome="done")) == len(WORKERS)


def test_full_disk_in_every_stage(containers):
    cluster, site, victim = containers.cluster, containers.site, "worker2"
    for name, text in FILES.items():
        site.write(f"all/{name}", text)

    def fill_during(stage, *source):
        held = "worker1" if stage == "shuffle" else victim  # a copy fills its receiver's disk
        containers.close(held, stage)
        job = containers.start(*source, per_host={victim: {"work_dir": SMALL_DISK}})
        containers.wait(held, stage)
        if held != victim:  # or the bundles that it has sent would make room
            wait_for(lambda: len(history(site, "copy", source=victim)) >= 3, "its own copies")
        cluster.shell(victim, f"! cat /dev/zero 2>/dev/null >{SMALL_DISK}/filler")
        containers.open(held, stage)
        return job

    for stage in STAGES:
        containers.finish(fill_during(stage, "--upload", "all"))
        failed = history(site, "attempt", outcome="failed") + history(
            site, "copy", outcome="failed"
        )
        assert "disk-full" in {entry["problem"]["kind"] for entry in failed}, stage
        cluster.shell(victim, f"rm {SMALL_DISK}/filler")

    # A host's own input cannot move.
    failure = site.finish(fill_during("map", "-i", "own"), 1)
    for words in (f"full on {victim}", SMALL_DISK, "free some space"):
        assert words in failure.stderr
    cluster.shell(victim, f"rm {SMALL_DISK}/filler")
    containers.finish(site.spawn("resume"))
