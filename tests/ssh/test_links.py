"""What a client's links cost, and what they do while its loop is busy."""

import threading

from sshmr.coordinator import client as clients
from sshmr.inventory import load_inventory, local_cluster
from sshmr.transport.link import HEARTBEAT
from sshmr.worker.runtime.protocol import encode
from tests.support.site import wait_for
from tests.support.sshd import LoopbackCluster


def test_heartbeats_leave_while_the_loop_is_blocked(monkeypatch):
    monkeypatch.setattr(clients, "BEAT_SECONDS", 0.01)
    sent = threading.Event()

    async def block():
        channel = (await client.link_to(client.cluster.hosts[0], 60)).channel
        send = channel.send
        channel.send = lambda data=b"": (send(data), data == encode(HEARTBEAT) and sent.set())
        return sent.wait(60)

    with clients.Client(local_cluster()) as client:
        assert client.run_on_loop(block)


def test_a_slow_network_gets_source_and_no_host_gets_a_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(clients, "QUICK_BYTES_PER_SECOND", float("inf"))
    monkeypatch.setattr(clients, "QUICK_SECONDS", 0)
    pack, compiled = clients.worker_code, []
    monkeypatch.setattr(clients, "worker_code", lambda *how: compiled.append(how[0]) or pack(*how))
    before = threading.active_count()
    with (
        LoopbackCluster(tmp_path, 5, trust=False) as cluster,
        clients.Client(load_inventory(cluster.inventory())) as client,
    ):
        client.log_in(60)
        wait_for(lambda: all(link.machine for link in client._links.values()), "the workers")
        wait_for(lambda: threading.active_count() <= before + 2, "the logins' threads to end")
    assert sorted(compiled) == [False, False, True, True, True]
