"""Whole jobs on hosts that are set up in unhelpful ways, against real sshd."""

import json
import re
import shutil
import stat
import subprocess
import sys
from socket import create_server

from sshmr.coordinator.shuffle.routes import NOT_WHOLE, REFUSED
from tests.support.pythons import oldest_and_newest
from tests.support.shuffles import HeldJob, all_direct, count_words, deal_words
from tests.support.site import wait_for
from tests.support.sshd import free_port, make_key
from tests.support.tiers import require

NOISY = "the peer's login script prints, which breaks scp"
DIRECT = {"shuffle": "direct"}


def reasons_by_target(routes):
    found = {}
    for (_, target), way in routes.items():
        found.setdefault(target, set()).add(way)
    return found


def test_login_scripts_that_print(make_site):
    site = make_site(4)
    greetings = ["echo hello", "printf hello", "printf hello", "echo hello >&2"]
    site.cluster.servers[2].options["Subsystem"] = None  # where scp itself would hang
    for server, greeting in zip(site.cluster.servers, greetings, strict=True):
        server.login_script = greeting
        server.restart()
    site.configure({"node2": {"transport": "openssh"}})
    assert reasons_by_target(count_words(site)) == {
        **{name: {NOISY} for name in ("node1", "node2", "node3")},
        "node4": {"direct"},
    }


def test_tcsh_fish_and_no_sftp_with_either_kind_of_key(make_site):
    shells = [shutil.which("tcsh"), shutil.which("fish")]
    require("shells", all(shells), "install tcsh and fish")
    site = make_site()
    site.cluster.servers[2].options["Subsystem"] = None
    for server, shell in zip(site.cluster.servers, [*shells, "/bin/sh"], strict=True):
        server.use_own_account(shell=shell)
    for peer_auth in ("existing", "job-key"):
        site.configure(peer_auth=peer_auth, **DIRECT)
        assert count_words(site) == all_direct(site.cluster.names)
        for server in site.cluster.servers:
            server.authorized_keys.write_text("")
            server.authorize(site.cluster.identity_file)


def test_settings_that_would_close_stdin_or_detach_ssh(make_site):
    site = make_site(2, {**DIRECT, "transport": "openssh"})
    homes = [server.home / ".ssh" / "config" for server in site.cluster.servers]
    for config in (site.cluster.ssh_config, *homes):
        habits = "StdinNull yes\nForkAfterAuthentication yes\nRemoteCommand tmux\n"
        config.write_text(habits + config.read_text())
    assert count_words(site) == all_direct(site.cluster.names)


def test_low_limits_and_one_login_per_pair(make_site):
    site = make_site(4, DIRECT, sshd_options={"MaxStartups": 2, "MaxSessions": 1})
    for number in range(20):
        site.put(number % 4, f"file{number}", "a\n")
    # A map for each file, and enough other keys that every pair copies more than once.
    job = ("-i", "in", "--mapper", "cat; seq 50", "--aggregate", "count", "-n", 8)
    counts = site.run(*job, "--incremental").table
    assert counts == dict.fromkeys(["a", *map(str, range(1, 51))], "20")
    copies = [copy for copy in site.manifest()["transfers"] if copy["route"] == "direct"]
    assert sum(copy["copies"] for copy in copies) > len(copies) == 12
    assert [server.logged("Accepted publickey") for server in site.cluster.servers] == [4] * 4


def test_two_jobs_at_once_in_a_shared_home_and_private_scratch_folders(make_site):
    site = make_site(2, trust=False)
    first, second = site.cluster.servers
    second.share_home_with(first)
    before = first.authorized_keys.read_bytes().rstrip()
    first.authorized_keys.write_bytes(before)
    site.configure(work_dir=first.work_dir, peer_auth="job-key", **DIRECT)
    counts = deal_words(site)
    one, other = HeldJob(site, "one"), HeldJob(site, "other", "--mapper", "tr w W")
    wait_for(lambda: one.is_held() and other.is_held(), "both shuffles")

    assert [stat.S_IMODE(path.stat().st_mode) for path in site.leftovers()] == [0o700] * 4
    assert first.authorized_keys.read_bytes().count(b"restrict,") == 2
    assert one.finish() == counts
    assert first.authorized_keys.read_bytes().count(b"restrict,") == 1
    assert other.finish() == {word.capitalize(): count for word, count in counts.items()}
    assert first.authorized_keys.read_bytes() == before
    assert site.leftovers() == []


def write_old_python(path):
    """It runs what it is sent like any Python, but claims a version that is hard to come by."""
    path.unlink(missing_ok=True)
    path.write_text(
        f"#!{sys.executable}\nimport sys\nsys.version_info = (3, 6)\n"
        "code, sys.argv = sys.argv[2], sys.argv[2:]\nexec(code)\n"
    )
    path.chmod(0o755)
    return path


def test_a_newer_python_is_found_where_python3_is_old_or_missing(make_site):
    site = make_site(2, {"shuffle": "relay"})
    for server in site.cluster.servers:
        (server.bin_dir / "python3").unlink()
        (server.bin_dir / "python3.8").symlink_to(oldest_and_newest()[0])
        (server.bin_dir / "env").symlink_to(shutil.which("env"))
        server.options.update(SetEnv=f"HOME={server.home} PATH={server.bin_dir}")
        server.use_own_account(shell="/bin/sh")
    for name in ("python3", "python3.9"):
        write_old_python(site.cluster.servers[0].bin_dir / name)
    hosts = json.loads(site.sshmr("check", "--json").stdout)["hosts"]
    assert [host["python"][:4] for host in hosts] == ["3.8.", "3.8."]


def test_a_missing_or_old_python_is_named_before_any_map(make_site, tmp_path):
    site = make_site(4)
    deal_words(site)
    old = write_old_python(tmp_path / "old-python")
    absent = {"python": "python3.0"}
    site.configure({"node2": absent, "node3": absent, "node4": {"python": old}})
    stderr = site.run("-i", "in", "--mapper", f"touch {tmp_path}/mapped", status=1).stderr
    assert "node[2-3]: cannot start python3.0" in stderr
    assert "node4: Python is too old: 3.6" in stderr
    assert not (tmp_path / "mapped").exists()
    assert site.leftovers() == []


def test_a_host_with_no_bash_no_scp_and_python_elsewhere(make_site):
    site = make_site()
    bare = site.cluster.servers[0]
    (bare.bin_dir / "python3").rename(bare.home / "my python")
    for tool in ("env", "cat"):
        (bare.bin_dir / tool).symlink_to(shutil.which(tool))
    bare.options.update(SetEnv=f"HOME={bare.home} PATH={bare.bin_dir}", Subsystem=None)
    bare.use_own_account(shell="/bin/sh")
    site.configure({"node1": {"python": "~/my python"}})
    routes = count_words(site, "--mapper", "cat | cat")
    assert routes == {
        pair: "ssh or scp is not installed" if "node1" in pair else "direct"
        for pair in all_direct(site.cluster.names)
    }


def test_workers_behind_a_bastion_and_nat(make_site):
    site = make_site(4)
    *workers, bastion = site.cluster.servers
    site.cluster.ssh_config.write_text(
        f"Host bastion\nHostName 127.0.0.1\nPort {bastion.port}\n"
        f"IdentityFile {site.cluster.identity_file}\nHost 127.0.0.1\nProxyJump bastion\n"
        + site.cluster.ssh_config.read_text()
    )
    # Its peers know node2 by another port, and nothing forwards to node3.
    inner_port = free_port()
    workers[1].options["Port"] = [workers[1].port, inner_port]
    workers[1].restart()
    site.cluster.servers = workers
    try:
        site.configure(
            {
                "node2": {"peer_address": f"127.0.0.1:{inner_port}"},
                "node3": {"peer_address": f"127.0.0.1:{bastion.port}"},
            }
        )
        assert reasons_by_target(count_words(site)) == {
            "node1": {"direct"},
            "node2": {"direct"},
            "node3": {"a server with another host key answers"},
        }
    finally:
        bastion.stop()
    assert workers[1].logged(f"on 127.0.0.1 port {inner_port} ") == 2
    assert bastion.logged("Accepted publickey") == 3  # and no worker, though their keys are good


def test_one_refused_pair_relays_alone_and_is_not_tried_again(make_site):
    site = make_site()
    first, second, third = site.cluster.servers
    third.authorized_keys.write_text("")
    for key in (site.cluster.identity_file, second.peer_key):
        third.authorize(key)
    refused = {("node1", "node3"): REFUSED.reason}
    assert count_words(site) == all_direct(site.cluster.names) | refused
    assert (first.logged("Connection from"), third.logged("Connection from")) == (3, 3)

    site.configure(**DIRECT)
    stderr = site.run("-i", "in", "--aggregate", "count", status=1).stderr
    assert re.search("the login is refused.*peer_auth: job-key", stderr, re.DOTALL)
    assert third.logged("Connection closed by authenticating user") == 2  # once for each job


def test_hosts_without_trust_stop_trying_and_never_get_the_agent(make_site, tmp_path_factory):
    site = make_site(5, trust=False)
    socket = tmp_path_factory.mktemp("agent") / "s"
    site.env["SSH_AUTH_SOCK"] = str(socket)
    config = site.cluster.ssh_config
    config.write_text(f"ForwardAgent yes\nIdentityAgent {socket}\n{config.read_text()}")
    site.configure({"node1": {"transport": "openssh"}})
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
        try:
            wait_for(socket.exists, "the agent")
            subprocess.run(["ssh-add", "-q", site.cluster.identity_file], env=site.env, check=True)
            routes = count_words(site, "--mapper", '[ -z "$SSH_AUTH_SOCK" ] && cat')
        finally:
            agent.kill()
    assert set(routes.values()) == {REFUSED.reason}
    assert [server.logged("Connection from") for server in site.cluster.servers] == [1 + 2] * 5


def test_a_refused_login_is_tried_once_even_where_the_job_goes_on(make_site):
    site = make_site(2)
    deal_words(site)
    locked = site.cluster.servers[1]
    site.configure({"node2": {"identity_file": make_key(site.root / "wrong")}})
    outcome = site.run("-i", "in", "--aggregate", "count", "--allow-partial", status=3)
    assert "the login was refused" in outcome.stderr
    assert locked.logged("Connection from") == 1


def test_a_copy_that_loses_its_data_and_exits_0(make_site):
    site = make_site(2)
    scp = site.write(site.cluster.servers[0].bin_dir / "scp", "#!/bin/sh\nexit 0\n")
    scp.chmod(0o755)
    assert count_words(site) == {
        ("node1", "node2"): NOT_WHOLE.reason,
        ("node2", "node1"): "direct",
    }


def test_a_silent_host_is_given_up_after_the_host_timeout(make_site):
    site = make_site(2)
    site.put(0, "a", "x\n")
    config = site.cluster.ssh_config
    config.write_text(f"ConnectTimeout 9999\n{config.read_text()}")
    with create_server(("127.0.0.1", 0)) as silent:
        site.configure({"node2": {"port": silent.getsockname()[1]}})
        stderr = site.run("-i", "in", "--mapper", "cat", "--host-timeout", 1, status=1).stderr
    assert "node2: cannot connect: timed out" in stderr
    assert "--allow-partial" in stderr
