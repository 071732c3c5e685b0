"""`sshmr check`, against real sshd."""

import json
import re
import shlex
import shutil
import subprocess
import sys

from tests.support.site import SSHMR
from tests.support.sshd import USER, free_port, make_key
from tests.support.tiers import require


def rows(outcome):
    table = outcome.stdout.decode().split("\n\n")[0]
    return {line.split()[0]: re.split(r"\s{2,}", line.strip())[1:] for line in table.splitlines()}


def test_a_healthy_cluster(make_site):
    site = make_site()
    site.put(0, "a", "12345")
    site.put(0, "b", "678")
    outcome = site.sshmr("check", "-i", "in")
    table = rows(outcome)
    assert table["host"] == ["login", "python", "cores", "memory", "scratch", "input"]
    assert re.fullmatch(
        r"ok 3\.\d+\.\d+ \d+ \S+ .iB \S+ .iB 2 files, 8 B", " ".join(table["node1"])
    )
    assert table["node2"][-1] == "0 files, 0 B"
    assert "direct scp works for 6 of 6 pairs" in outcome.lines
    assert (outcome.stderr, site.leftovers()) == ("", [])
    assert list(site.root.glob("state/sshmr/jobs/*")) == []


def test_each_failure_has_its_fix_and_equal_ones_fold(make_site):
    site = make_site(7, trust=False)
    locked = {"identity_file": make_key(site.root / "wrong")}
    site.cluster.servers[4].login_script = r"printf '\033[2J[red]hello'"
    site.cluster.servers[4].restart()
    broken = {
        "node3": locked,
        "node4": locked,
        "node5": {"python": "nowhere"},
        "node6": {"work_dir": site.write("a file", "") / "below"},
        "node7": {"port": free_port()},
    }
    site.configure(broken)
    outcome = site.sshmr("check", "-i", "absent", status=1)
    table = rows(outcome)
    assert [table[name].index("FAILED") for name in broken] == [0, 0, 1, 4, 0]
    for expected in (
        "node[3-4]: the login was refused",
        "node5: cannot start nowhere",
        r"\x1b[2J[red]hello",
        "node6: cannot make a work folder",
        "node7: cannot connect",
        "node[1-2]: no file matches absent",
    ):
        assert expected in outcome.stderr
    assert outcome.stderr.count("\n  next ") == 5
    assert re.search(
        r"2 pairs will relay through this machine: the login is refused\n"
        r" +pairs +node\[1-2\] to node\[1-2\]\n +next +set peer_auth: job-key",
        outcome.stdout.decode(),
    )
    assert site.leftovers() == []


def test_a_pair_that_cannot_copy_fails_only_a_direct_shuffle(make_site):
    site = make_site(2)
    # Only a real copy shows this: the login works, and scp says that all went well.
    site.write(site.cluster.servers[0].bin_dir / "scp", "#!/bin/sh\n").chmod(0o755)
    for shuffle, status in (("auto", 0), ("direct", 1)):
        site.configure(shuffle=shuffle)
        found = json.loads(site.sshmr("check", "--json", status=status).stdout)
        assert found["ok"] == (status == 0)
        assert [(pair["from"], pair["reason"]) for pair in found["pairs"]] == [
            ("node1", "scp did not deliver the file whole"),
            ("node2", None),
        ]
        assert all(host["scratch"] > 0 and not host["error"] for host in found["hosts"])


def test_an_unknown_key_is_refused_with_the_command_that_trusts_it(make_site):
    site = make_site(1)
    site.cluster.known_hosts.write_text("")
    site.put(0, "a", f"{USER}\n")
    site.inventory = site.inventory.rename(site.root / "my cluster.yaml")
    command = re.search("trust it with: (.*)", site.run("-i", "in", status=1).stderr)[1]
    assert shlex.split(command) == ["sshmr", "check", "--accept-new", "-c", str(site.inventory)]
    site.sshmr("check", "--accept-new")
    assert site.cluster.known_hosts.read_text() == site.cluster.servers[0].known_hosts_line


def test_input_that_a_job_would_refuse(make_site):
    site = make_site(2)
    first = site.cluster.servers[0]
    site.put(0, "a", "a\n")
    for complaint, second in {
        "node[1-2] see the very same file": {"port": first.port, "data_dir": first.data_dir},
        "no file matches typo": {"inputs": ["in", "typo"]},
    }.items():
        site.configure({"node2": second}, inputs=["in"])
        assert complaint in site.run(status=2).stderr
        assert complaint in site.sshmr("check", status=1).stderr


def test_a_noexec_work_folder_is_found_and_named_in_a_job(local):
    mount = f'mount -t tmpfs -o noexec tmpfs {local.scratch} && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    require("mounts", subprocess.run([*private, "true"]).returncode == 0, "allow user namespaces")

    def sshmr(*arguments):
        command = [*private, *SSHMR, *arguments]
        done = subprocess.run(command, cwd=local.folder, env=local.env, capture_output=True)
        return done.returncode, b"mounted noexec" in done.stderr

    local.put(0, "a", "x\n")
    local.write("map.sh", "#!/bin/sh\ncat\n").chmod(0o755)
    job = ("run", "-i", "in", "--file", "map.sh", "--retries", "0", "--mapper")
    assert sshmr("check") == sshmr(*job, "./map.sh") == (1, True)
    assert sshmr(*job, "sh map.sh") == (0, False)


FIPS_PYTHON = """#!{python}
import hashlib, sys
def refuse(*arguments, **options):
    raise ValueError("[digital envelope routines] unsupported")
hashlib.md5 = hashlib.blake2b = hashlib.blake2s = refuse
start = sys.argv.index("-Sc") + 1
code, sys.argv = sys.argv[start], sys.argv[start:]
exec(code)
"""


def test_fips_mode_and_an_old_client_are_noted_and_stop_no_job(make_site):
    """Both are stand-ins: a Python that refuses those digests, and an ssh that claims its age."""
    site = make_site(2)
    python = site.write("bin/fips", FIPS_PYTHON.format(python=sys.executable))
    claim = '[ "$1" = -V ] && echo OpenSSH_7.4p1 >&2 && exit'
    ssh = site.write("bin/ssh", f'#!/bin/sh\n{claim}\nexec {shutil.which("ssh")} "$@"')
    for program in (python, ssh):
        program.chmod(0o755)
    site.env["PATH"] = f"{ssh.parent}:{site.env['PATH']}"
    site.configure({"node2": {"python": python}}, shuffle="direct", peer_auth="job-key")
    found = json.loads(site.sshmr("check", "--json").stdout)
    assert [host["fips"] for host in found["hosts"]] == [False, True]
    assert "FIPS mode is on for node2" in found["notes"][0]
    assert "OpenSSH 7.4, where sshmr needs 7.6" in found["notes"][1]
    site.put(1, "a", "x\nx\n")
    assert site.run("-i", "in", "--aggregate", "count").table == {"x": "2"}
