"""What the machine that runs sshmr must allow."""

import json
import resource
import subprocess
import sys

import pytest


@pytest.fixture
def many_names(make_site):
    """One server under 24 names, which is too many for 40 open files."""
    site = make_site(1, {"shuffle": "relay"})
    text = site.inventory.read_text().replace("name: node1", "name: n[1-24]")
    site.inventory.write_text(text.replace("  address: 127.0.0.1\n", ""))
    config = site.cluster.ssh_config
    config.write_text(f"HostName 127.0.0.1\n{config.read_text()}")
    return site


def check_under(site, soft, hard, status):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    return site.finish(site.spawn("check", "--json", preexec_fn=limit), status)


def test_the_soft_limit_on_open_files_is_raised(many_names):
    hosts = json.loads(check_under(many_names, 40, 1024, 0).stdout)["hosts"]
    assert [host["login"] for host in hosts] == [True] * 24


def test_a_hard_limit_that_is_too_low_is_named(many_names):
    assert "ulimit" in check_under(many_names, 40, 40, 1).stderr


@pytest.mark.parametrize("use", ["from sshmr.cli import main; main()", "sshmr.run"])
def test_windows_is_told_to_use_wsl(use):
    """A stand-in, with Windows' name and without the modules that it lacks."""
    code = (
        "import click, sys, sshmr; sys.platform = 'win32';"
        f"sys.modules.update(dict.fromkeys(['fcntl', 'pwd', 'resource', 'termios'])); {use}"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "inside WSL" in done.stderr.splitlines()[-1]
