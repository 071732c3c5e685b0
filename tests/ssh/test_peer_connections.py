"""Logins between workers: not repeated once refused, closed when idle, and few at a time."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import sshmr
from sshmr.coordinator.shuffle import routes
from tests.support.shuffles import all_direct, count_words, deal_words
from tests.support.shuffles import routes as routes_taken
from tests.support.site import wait_for
from tests.support.sshd import installed_tool, make_key


def refusals(site):
    return sum(server.logged("by authenticating user") for server in site.cluster.servers)


def masters(site):
    """The open connections from workers, counted by the port that they lead to."""
    found = Counter()
    for pid in site.processes():
        try:
            with open(f"/proc/{pid}/cmdline") as file:
                words = file.read().split("\0")
        except OSError:
            continue
        if "-M" in words and words[0].endswith("ssh"):
            found.update(word for word in words if word.startswith("-oPort="))
    return found


def test_a_refusal_is_remembered_until_a_check_or_another_inventory(make_site):
    site = make_site(2, trust=False)
    for server in site.cluster.servers:  # it bans an address after a few refusals
        server.sshd = installed_tool("openssh-newest", "sshd")
        server.options["PerSourcePenalties"] = "authfail:4"
        server.restart()
    assert set(count_words(site).values()) == {routes.REFUSED.reason}
    for _ in range(2):
        assert set(count_words(site).values()) == {routes.REFUSED_EARLIER.reason}
    assert refusals(site) == 2

    site.configure(slots=1)
    count_words(site)
    assert refusals(site) == 4

    first, second = site.cluster.servers
    first.authorize(make_key(second.peer_key))
    site.sshmr("check")
    assert refusals(site) == 5
    assert count_words(site) == {
        ("node2", "node1"): "direct",
        ("node1", "node2"): routes.REFUSED_EARLIER.reason,
    }
    assert refusals(site) == 5


def test_idle_connections_close_while_the_job_goes_on(make_site, monkeypatch):
    monkeypatch.setattr(routes, "IDLE_SECONDS", 0.3)
    site = make_site(2, {"shuffle": "direct"})
    counts, gate = deal_words(site), site.root / "gate"
    reducer = f"touch {gate}; while [ -e {gate} -a ! -e {gate}.open ]; do sleep 0.05; done; uniq"
    with ThreadPoolExecutor() as pool:
        job = pool.submit(sshmr.run, input="in", reducer=reducer, cluster=site.inventory)
        try:
            wait_for(gate.exists, "the shuffle")
            wait_for(lambda: not masters(site), "the connections to close")
            assert not job.done()
        finally:
            gate.with_suffix(".open").touch()
    assert len(job.result().pairs) == len(counts)
    assert routes_taken(job.result().manifest) == all_direct(site.cluster.names)


def test_all_to_all_with_room_for_only_two_connections_a_host(make_site, monkeypatch):
    monkeypatch.setattr(routes, "CONNECTIONS_PER_HOST", 2)
    site = make_site(6, {"shuffle": "direct", "slots": 1})
    counts, most = deal_words(site), 0
    with ThreadPoolExecutor() as pool:
        job = pool.submit(sshmr.run, input="in", aggregate="count", cluster=site.inventory)
        while wait([job], 0.1).not_done:
            most = max([most, *masters(site).values()])
    assert {word: str(count) for word, count in job.result().pairs} == counts
    assert routes_taken(job.result().manifest) == all_direct(site.cluster.names)
    assert 0 < most <= 3  # one that is being closed may still show
