"""What a channel promises, over every transport."""

import asyncio
import os
import random
import shutil
import signal
import sys
import threading
import time
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import pytest

from sshmr.errors import HostError
from sshmr.inventory import load_inventory, local_cluster
from tests.support.logins import new_connector
from tests.support.site import wait_for
from tests.support.sshd import LoopbackCluster
from tests.support.tiers import require


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("channels"), 1) as cluster:
        yield cluster


@pytest.fixture(params=["local", "paramiko", "openssh"])
def host(request):
    threads = set(threading.enumerate())
    if request.param == "local":
        yield local_cluster().hosts[0]
    else:
        cluster = request.getfixturevalue("cluster")
        yield load_inventory(cluster.inventory(transport=request.param)).hosts[0]
    wait_for(lambda: set(threading.enumerate()) <= threads, "the threads to end")


def read_all(channel):
    return b"".join(iter(lambda: channel.recv(60), b""))


def output_of(host, argv):
    with closing(new_connector().open(host, argv)) as channel:
        return read_all(channel).decode()


@asynccontextmanager
async def attached(host, script):
    """Gives the channel of a running script, and a reader of its output."""
    with closing(new_connector().open(host, ["sh", "-c", f"echo; {script}"])) as channel:
        reader = asyncio.StreamReader()
        channel.attach(lambda data: reader.feed_data(data) if data else reader.feed_eof())
        try:
            await reader.readline()
            yield channel, reader
        finally:
            channel.detach()


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_bytes_pass_both_ways_at_once(host):
    data = random.Random(1).randbytes(8 << 20)

    async def echo():
        async with attached(host, f"head -c {len(data)}") as (channel, reader):
            channel.send(data[:100])
            await asyncio.to_thread(channel.send, data[100:])
            assert await reader.read() == data
            channel.send(data)  # after the end, which is no error

    asyncio.run(echo())


def test_stderr_is_drained_and_its_end_is_kept(host):
    noise = "head -c 5000000 /dev/zero >&2; echo last words >&2; echo done"

    def check(channel, output):
        assert output == b"done\n"
        assert channel.stderr_text().endswith("last words\n")
        assert len(channel.stderr_text()) < 20_000

    async def on_the_loop():
        async with attached(host, noise) as (channel, reader):
            check(channel, await reader.read())

    with closing(new_connector().open(host, ["sh", "-c", noise])) as channel:
        check(channel, read_all(channel))
    asyncio.run(on_the_loop())


def test_a_command_that_does_not_read_blocks_neither_sending_nor_closing(host):
    async def flood():
        async with attached(host, "echo $$; exec sleep 200") as (channel, reader):
            channel.send(bytes(16 << 20))
            return int(await reader.readline())

    pid = asyncio.run(flood())
    if host.is_local:
        assert not is_running(pid)
    else:
        os.kill(pid, signal.SIGKILL)  # sshd leaves a command that ignores its stdin running


def test_an_idle_channel_has_no_thread_but_paramiko_s_own(host):
    before = threading.active_count()

    async def idle():
        async with attached(host, "cat"):
            own = host.transport == "paramiko"
            wait_for(lambda: threading.active_count() <= before + own, "the threads to end")

    asyncio.run(idle())


def test_close_lets_the_command_tidy_up(host, tmp_path):
    flag = tmp_path / "tidied"
    channel = new_connector().open(host, ["sh", "-c", 'echo; cat; touch "$0"', str(flag)])
    channel.recv(60)
    channel.close()
    while host.transport != "local" and not flag.exists():
        time.sleep(0.01)
    assert flag.exists()


def test_a_local_command_has_its_own_session_in_this_folder():
    code = "import os; print(os.getsid(0) == os.getpid(), os.getcwd())"
    host = local_cluster().hosts[0]
    assert output_of(host, [sys.executable, "-c", code]) == f"True {os.getcwd()}\n"
    with pytest.raises(HostError, match="cannot start"):
        new_connector().open(host, ["/no/such/python"])


@pytest.mark.parametrize("transport", ["paramiko", "openssh"])
def test_a_frozen_server_cannot_block_close_and_a_dead_one_ends_the_stream(tmp_path, transport):
    async def freeze_and_stop():
        async with attached(host, "cat") as (channel, _):
            for pid in server.connection_pids():
                os.kill(pid, signal.SIGSTOP)
            channel.send(bytes(16 << 20))
        async with attached(host, "cat") as (_, reader):
            server.stop()
            assert await reader.read() == b""

    with LoopbackCluster(tmp_path, 1) as cluster:
        [server], [host] = cluster.servers, load_inventory(cluster.inventory()).hosts
        host = replace(host, transport=transport)
        asyncio.run(freeze_and_stop())
        server.start()
        assert output_of(host, ["echo", "back"]) == "back\n"


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh", "fish"])
def test_words_reach_the_command_unchanged_in_every_shell(tmp_path, shell):
    require("shells", shutil.which(shell), f"install {shell}")
    words = ["a b", '"$HOME" `x` (y); *', "it's", "hi!there", "back\\\\slash", "", "~", "{a,b}%"]
    with LoopbackCluster(tmp_path, 1, shell=shutil.which(shell), login_script="printf hi") as ssh:
        home = ssh.servers[0].home
        (home / "my printf").symlink_to(shutil.which("printf"))
        # Or fish builds its completions in the background.
        for folder in (".local/share", ".cache"):
            (home / folder / "fish/generated_completions").mkdir(parents=True)
        for transport in ("paramiko", "openssh"):
            [host] = load_inventory(ssh.inventory(transport=transport)).hosts
            output = output_of(host, ["env", "A=1", "~/my printf", "<%s>", *words])
            assert output.removeprefix("hi") == "".join(f"<{word}>" for word in words)


def test_paramiko_uses_gcm_and_leaves_rekeying_to_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr("paramiko.Packetizer.REKEY_BYTES", 1 << 18)
    data = bytes(4 << 20)
    for limit, rekeys in [("default", False), ("512K", True)]:
        options = {"LogLevel": "DEBUG1", "RekeyLimit": limit}
        with LoopbackCluster(tmp_path / limit, 1, sshd_options=options) as cluster:
            [host] = load_inventory(cluster.inventory(transport="paramiko")).hosts
            assert output_of(host, ["head", "-c", str(len(data)), "/dev/zero"]) == data.decode()
            log = cluster.servers[0].log.read_text()
        assert "cipher: aes128-gcm@openssh.com" in log
        assert (log.count("SSH2_MSG_KEXINIT received") > 1) == rekeys


@pytest.mark.parametrize("trust", [True, False])
def test_test_servers_reach_each_other_only_with_trust(tmp_path, trust):
    with LoopbackCluster(tmp_path, 2, trust=trust) as cluster:
        host, peer = load_inventory(cluster.inventory()).hosts
        options = ["-oBatchMode=yes", "-o", f"UserKnownHostsFile={peer.known_hosts}"]
        argv = ["ssh", *options, "-i", peer.identity_file, "-p", str(peer.port), peer.address]
        expected = f"{cluster.servers[1].home}\n" if trust else ""
        assert output_of(host, ["sh", "-c", '"$@" || :', "sh", *argv, "echo $HOME"]) == expected
