"""Word count on containers, by each of the ways that a shuffle can travel."""

import os
import struct
import uuid
from collections import Counter

from sshmr.coordinator.shuffle.routes import UNREACHABLE
from tests.support.compose import DOCKER_DIR, WORKERS, require_engine, run
from tests.support.shuffles import all_direct, routes
from tests.support.site import EXAMPLES, Site
from tests.support.wheels import numpy_wheels, only_from

# A time zone file: no transitions, and one offset of nine hours east.
UTC_PLUS_9 = struct.pack("!4s16x6llBB4s", b"TZif", 0, 0, 0, 0, 1, 4, 9 * 3600, 0, 0, b"JST")


def test_word_count_by_direct_scp_with_the_job_key_and_by_relay(docker_cluster, tmp_path):
    site, counts = Site(tmp_path), Counter()
    for rank, worker in enumerate(WORKERS):
        pairs = [first + second for first in "abcdefgh" for second in "stuvwxyz"[rank:]]
        words = [pair.ljust(150_000, "x") for pair in pairs]  # enough to repay every login
        docker_cluster.put(worker, "words.txt", " ".join(words))
        counts.update(words)

    def traces():
        listing = "cat ~/.ssh/authorized_keys; ls -AR ~ /var/tmp"
        return [docker_cluster.shell(worker, listing) for worker in WORKERS]

    def count_words(**settings):
        before = traces()
        site.inventory = docker_cluster.inventory(**settings)
        outcome = site.run(EXAMPLES / "wordcount.py", "-i", "*.txt", "--slots", 1)
        assert outcome.table == {word: str(count) for word, count in counts.items()}
        assert traces() == before
        return routes(site.manifest())

    assert count_words(shuffle="direct") == all_direct(WORKERS)

    docker_cluster.set_trust(False)
    docker_cluster.shell(
        "worker2", "rm -f /etc/localtime; cat >/etc/localtime", input=UTC_PLUS_9, user="root"
    )
    assert docker_cluster.shell("worker2", "date +%z") == "+0900\n"
    assert count_words(shuffle="direct", peer_auth="job-key") == all_direct(WORKERS)

    docker_cluster.set_trust(True)
    docker_cluster.isolate_workers()
    assert count_words() == dict.fromkeys(all_direct(WORKERS), UNREACHABLE.reason)


def test_packages_reach_containers_that_have_no_route_out(docker_cluster, tmp_path):
    site = Site(tmp_path)
    site.inventory = docker_cluster.inventory()
    site.env.update(only_from(numpy_wheels(11), tmp_path / "cache"))
    docker_cluster.remove_routes_out()
    for rank, worker in enumerate(WORKERS):
        docker_cluster.put(worker, "numbers.txt", f"{worker} {rank} 10\n")
        routes = docker_cluster.shell(worker, "tail -n +2 /proc/net/route | cut -f2").split()
        assert routes and "00000000" not in routes
        docker_cluster.shell(worker, "! python3 -c 'import numpy' && ! python3 -m pip")
    code = "name, *row = line.split(); yield name, numpy.array(row, int).sum()"
    site.write("job.py", f"import numpy\ndef mapper(_, line): {code}\n")
    table = site.run("job.py", "-i", "*.txt", "--with", "numpy", "--slots", 1).table
    assert table == {worker: str(10 + rank) for rank, worker in enumerate(WORKERS)}
    site.sshmr("clean")
    assert {docker_cluster.shell(worker, "ls -A /var/tmp") for worker in WORKERS} == {""}


def test_up_run_and_down(tmp_path):
    require_engine()
    project = f"sshmr-test-{uuid.uuid4().hex[:8]}"
    env = os.environ | {"COMPOSE_PROJECT_NAME": project, "SSHMR_CLUSTER_STATE": str(tmp_path / "s")}
    try:
        run(DOCKER_DIR / "cluster", "up", env=env)
        top = [
            line.split("\t") for line in run(DOCKER_DIR / "cluster", "run", env=env).splitlines()
        ]
    finally:
        run(DOCKER_DIR / "cluster", "down", env=env)
    assert len(top) == 10
    assert int(dict(top)["the"]) > 50
    label = f"label=com.docker.compose.project={project}"
    assert run("docker", "ps", "--all", "--quiet", "--filter", label) == ""
    assert list((tmp_path / "s").iterdir()) == []
