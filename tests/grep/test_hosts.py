"""`sshmr grep` streams from every host at once, and says what it could not search."""

import gzip
import os
import pty
import signal
import socket

import pytest

from tests.support.site import wait_for
from tests.support.sshd import free_port


def spawn(site, *words, **popen):
    return site.spawn("grep", "-c", site.inventory, *words, **popen)


def grep(site, *words, status=0):
    return site.finish(spawn(site, *words), status)


def hold(server, gate):
    """Keeps logins to the server waiting until the file exists."""
    server.login_script = f"until [ -e {gate} ]; do sleep 0.05; done"
    server.restart()


def test_statuses(make_site):
    site = make_site(2, {"inputs": ["in"]})
    paths = [site.put(host, "a.log", "x\nhit\n") for host in (0, 1)]
    expected = [f"node{n}:{path}:2:hit" for n, path in enumerate(paths, 1)]
    assert sorted(grep(site, "hit").lines) == expected
    assert grep(site, "-H", "node2", "hit", "in/*.log").lines == expected[1:]
    assert grep(site, "absent", status=1).stderr == ""
    assert "Unmatched" in grep(site, "-E", "a(", status=2).stderr
    assert "no file matches in/*.txt" in grep(site, "hit", "in/*.txt", status=2).stderr
    site.put(0, "cut.gz", gzip.compress(b"hit\n" + os.urandom(600_000))[:-99])
    site.put(1, "wide", "a hit\n".encode("utf-16"))
    partial = grep(site, "^hit$", status=3)
    assert len(partial.lines) == 3
    assert "node1: " in partial.stderr and "cut.gz" in partial.stderr
    assert "wide: it is UTF-16" in partial.stderr
    assert site.leftovers() == []
    assert not list(site.root.glob("state/sshmr/jobs/*"))


def test_a_slow_or_dead_host_holds_back_no_other(ssh):
    for host in range(3):
        ssh.put(host, "a", "hit\n")
    hold(ssh.cluster.servers[1], gate := ssh.root / "gate")
    ssh.configure({"node3": {"port": free_port()}})
    search = spawn(ssh, "hit", "in/*", "--host-timeout", 100, bufsize=0)
    assert search.stdout.readline().startswith(b"node1:")
    gate.touch()
    rest = ssh.finish(search, status=3)
    assert [line[:6] for line in rest.lines] == ["node2:"]
    assert "node3" in rest.stderr


def test_a_host_that_stops_answering_is_given_up(make_site):
    site = make_site(2)
    site.put(0, "a", "hit\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        site.configure({"node2": {"port": silent.getsockname()[1]}})
        done = grep(site, "hit", "in/*", "--host-timeout", 8, status=3)
    assert len(done.lines) == 1
    assert "node2" in done.stderr


def test_limit_head_and_ctrl_c_do_not_wait_for_any_host(make_site):
    site = make_site(2)
    site.put(0, "a", "first\n" + "hit\n" * 300_000)
    hold(site.cluster.servers[1], gate := site.root / "gate")
    patient = ("in/*", "--host-timeout", 1000)
    try:
        limited = grep(site, "hit", "--limit", 20, *patient)
        assert [int(line.split(":")[2]) for line in limited.lines] == list(range(2, 22))
        for pattern in ("hit", "first"):
            search = spawn(site, pattern, *patient)
            search.stdout.readline()
            search.stdout.close()
            assert (search.wait(30), search.stderr.read()) == (0, b"")
        search = spawn(site, "first", *patient)
        search.stdout.readline()
        search.send_signal(signal.SIGINT)
        assert "node" in site.finish(search, status=130).stderr.partition("unfinished")[2]
        assert site.leftovers() == []
    finally:
        gate.touch()


def test_a_retry_repeats_no_line(make_site):
    site = make_site(1)
    count, server = 200_000, site.cluster.servers[0]
    site.put(0, "a", f"hit {'.' * 30}\n" * count)
    search = spawn(site, "hit", "in/*")
    lines = [search.stdout.readline()]  # and the unread pipe holds the search up
    server.drop_connections()
    lines += search.stdout
    assert search.wait() == 0
    assert [int(line.split(b":")[2]) for line in lines] == list(range(1, count + 1))
    assert server.logged("Accepted publickey") == 2
    wait_for(lambda: not site.processes(), "the workers to end")
    assert site.leftovers() == []


def test_a_source_is_searched_and_its_failure_is_named(make_site):
    site = make_site(2)
    site.put(0, "a", "x\nhit\n")
    done = grep(site, "hit", "--source", "cat in/a", status=3)
    assert done.lines == ["node1:cat in/a:2:hit"]
    assert "node2" in done.stderr and "No such file" in done.stderr


def test_a_terminal_gets_colour_and_none_of_the_logs_own_escapes(local):
    local.put(0, "a", "errors, an error \x1b[2J\r\n")
    local.env |= {"TERM": "xterm", "NO_COLOR": ""}
    for words in (["-w", "error"], ["error "]):
        screen, terminal = pty.openpty()
        local.finish(local.spawn("grep", *words, "in", stdout=terminal))
        shown = os.read(screen, 4096)
        os.close(screen)
        os.close(terminal)
        assert b"errors, an \x1b[01;31m" + words[-1].encode() + b"\x1b[m" in shown
        assert shown.endswith(b"\\x1b[2J\r\n")


@pytest.mark.parametrize("command", ["cat in/a", "cat in/a; echo $$"])
def test_a_source_runs_again_after_a_lost_connection(make_site, command):
    site, count = make_site(1), 200_000
    site.put(0, "a", f"hit {'.' * 30}\n" * count)
    search = spawn(site, "hit", "--source", command)
    lines = [search.stdout.readline()]
    site.cluster.servers[0].drop_connections()
    lines += search.stdout
    assert [int(line.split(b":")[2]) for line in lines] == list(range(1, len(lines) + 1))
    if "$$" in command:
        assert search.wait() and b"its output has changed" in search.stderr.read()
    else:
        assert (search.wait(), len(lines)) == (0, count)


def test_a_search_that_fails_for_good_names_its_files(make_site):
    site = make_site(2, {"inputs": ["in"]})
    whole, lacking = (site.put(host, "a.log", "hit\n") for host in (0, 1))
    broken = "#!/bin/sh\n/bin/grep -q hit && { echo broken >&2; exit 2; }; exit 1"
    site.write(site.cluster.servers[1].bin_dir / "grep", broken).chmod(0o755)
    partial = grep(site, "-E", "h(i|x)+t", status=3)
    assert partial.lines == [f"node1:{whole}:1:hit"] and str(lacking) in partial.stderr
