"""The cluster itself, through plain ssh: a fault that does nothing would let other tests pass."""

import subprocess

from tests.support.compose import SMALL_DISK

PEER_SSH = (
    "ssh -o BatchMode=yes -o ConnectTimeout={} -o StrictHostKeyChecking=accept-new {} hostname"
)


def ssh(cluster, worker, command, patience=30):
    program, *options = cluster.ssh_command(worker)
    argv = [program, "-o", f"ConnectTimeout={patience}", *options, command]
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def hop(cluster, source, target, patience=30):
    return ssh(cluster, source, PEER_SSH.format(patience, target))


def test_workers_have_their_own_data_and_the_trust_asked_for(docker_cluster):
    docker_cluster.put("worker2", "logs/a b.txt", "only here\n")
    for worker in docker_cluster.workers:
        listing = ssh(docker_cluster, worker, "whoami; hostname; cat /data/*/*").stdout
        assert listing == f"worker\n{worker}\n" + "only here\n" * (worker == "worker2")

    full = ssh(docker_cluster, "worker1", f"head -c 9M /dev/zero >{SMALL_DISK}/file")
    assert "No space left" in full.stderr

    assert hop(docker_cluster, "worker1", "worker2").stdout == "worker2\n"
    docker_cluster.set_trust(False)
    assert "Permission denied (publickey)" in hop(docker_cluster, "worker1", "worker2").stderr


def test_faults_and_caps_take_effect(docker_cluster):
    for fault, repair in [
        (docker_cluster.pause, docker_cluster.unpause),
        (docker_cluster.disconnect, docker_cluster.reconnect),
    ]:
        fault("worker1")
        assert "timed out" in ssh(docker_cluster, "worker1", "true", patience=1).stderr
        repair("worker1")
        assert ssh(docker_cluster, "worker1", "true").returncode == 0

    docker_cluster.isolate_workers(["worker1", "worker2"])
    assert "port 22: Permission denied" in hop(docker_cluster, "worker1", "worker2").stderr
    docker_cluster.isolate_workers(["worker3", "worker4"], silently=True)
    assert "timed out" in hop(docker_cluster, "worker3", "worker4", patience=1).stderr

    docker_cluster.cap_cpu(0.4, ["worker1"])
    quota = "cd /sys/fs/cgroup; cat cpu.max || cat cpu/cpu.cfs_quota_us"
    assert docker_cluster.shell("worker1", quota).split()[0] == "40000"

    docker_cluster.cap_bandwidth(100, ["worker1"])
    assert hop(docker_cluster, "worker1", "worker3").stdout == "worker3\n"
    shaped = docker_cluster.shell("worker1", "awk '/inbound/ { print $2 }' /proc/net/dev")
    assert int(shaped) > 0
