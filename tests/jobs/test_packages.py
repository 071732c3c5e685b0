"""Packages that travel with a job, on real sshd. The wheels are made here."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

import sshmr
from sshmr.worker.packages.imports import SITE_PACKAGES
from tests.support.pythons import oldest_and_newest
from tests.support.site import SSHMR, wait_for
from tests.support.wheels import build_wheel, only_from

JOB = """
import alpha, os
def mapper(path, line):
    yield line, alpha.VERSION
"""
HEADER = '# /// script\n# dependencies = ["alpha"]\n# ///\n'
PROGRAM = {"alpha/cli.py": "import sys, beta\ndef main(): print(sys.stdin.read().upper(), end='')"}


def supply(site):
    wheels = site.root / "wheels"
    site.env.update(only_from(wheels, site.root / "cache"))
    site.write("job.py", JOB)
    for host in range(len(site.work_dirs())):
        site.put(host, "name", f"host{host}\n")
    return wheels


def entries(site):
    return [entry for cache in site.leftovers() for entry in cache.iterdir()]


def sent(site):
    return site.manifest()["packages"]["sent_bytes"]


@pytest.fixture
def mixed(make_site):
    """Two hosts, with the oldest and the newest Python."""
    site = make_site(2)
    names = [server.name for server in site.cluster.servers]
    site.configure({n: {"python": p} for n, p in zip(names, oldest_and_newest(), strict=True)})
    return site


def test_packages_are_sent_once_and_go_with_clean(site):
    wheels = supply(site)
    build_wheel(
        wheels, "alpha", requires=["beta"], files=PROGRAM, programs={"up": "alpha.cli:main"}
    )
    build_wheel(wheels, "beta", files={"beta/blob": os.urandom(100_000)})
    build_wheel(wheels, "gamma")
    hosts = [f"host{n}" for n in range(len(site.work_dirs()))]
    site.write("header.py", HEADER + JOB)
    assert site.run("header.py", "-i", "in").table == dict.fromkeys(hosts, "1.0")
    assert sent(site) > 100_000 * len(hosts)
    assert {path.stat().st_mode & 0o777 for path in site.leftovers()} == {0o700}

    command = "up && python3 -c 'import gamma'"
    outcome = site.run("-i", "in", "--mapper", command, "--with", "alpha", "--with", "gamma")
    assert sorted(outcome.lines) == [name.upper() for name in hosts]
    assert 0 < sent(site) < 100_000  # beta was there already

    shutil.rmtree(wheels)
    assert site.run("job.py", "-i", "in", "--with", "alpha").table == dict.fromkeys(hosts, "1.0")
    assert sent(site) == 0

    for entry in entries(site):  # as a cleaner of /var/tmp does
        (entry / SITE_PACKAGES / "alpha" / "__init__.py").unlink()
    assert site.run("job.py", "-i", "in", "--with", "alpha").table == dict.fromkeys(hosts, "1.0")
    site.sshmr("clean")
    assert site.leftovers() == []


def test_two_pythons_share_a_version_or_the_summary_says_how_they_differ(mixed):
    wheels = supply(mixed)
    build_wheel(wheels, "alpha", "2.0", python=">=3.9")
    old = build_wheel(wheels, "alpha", "1.0")
    outcome = mixed.run("job.py", "-i", "in", "--with", "alpha")
    assert outcome.table == {"host0": "1.0", "host1": "1.0"}
    assert "differ" not in outcome.stderr

    old.unlink()
    refusal = mixed.run("-i", "in", "--mapper", "cat", "--with", "alpha>=2", status=2).stderr
    first, second = (server.name for server in mixed.cluster.servers)
    assert "alpha>=2" in refusal and "Python 3.8" in refusal
    assert first in refusal and second not in refusal

    build_wheel(wheels, "alpha", "1.5", f"cp38-cp38-manylinux2014_{os.uname().machine}")
    outcome = mixed.run("job.py", "-i", "in", "--with", "alpha")
    assert outcome.table == {"host0": "1.5", "host1": "2.0"}
    assert f"alpha 1.5 on {first}, 2.0 on {second}" in outcome.stderr

    mixed.write("new.py", '# /// script\n# requires-python = ">=3.9"\n# ///\n' + JOB)
    assert "requires Python >=3.9" in mixed.run("new.py", "-i", "in", status=2).stderr


AS_IN_A_VENV = """
import importlib.metadata, pathlib, subprocess, sys, sysconfig
import alpha, hidden

def data():
    [listed] = [f for f in importlib.metadata.files("alpha") if f.name == "table"]
    prefixes = sys.prefix, sysconfig.get_path("data"), pathlib.Path(alpha.__file__).parents[4]
    paths = [listed.locate(), *(pathlib.Path(p, "share/alpha/table") for p in prefixes)]
    return "".join(path.read_text() for path in paths)

def main():
    print(data())

def mapper(path, line):
    commands = ["show"], ["script"], [sys.executable, "-c", "import alpha.cli; alpha.cli.main()"]
    printed = [subprocess.check_output(command, text=True).strip() for command in commands]
    yield line, " ".join([data(), *printed])
"""


def test_data_files_and_programs_are_found_as_in_a_venv(mixed):
    files = {
        "alpha/cli.py": AS_IN_A_VENV,
        "alpha.pth": "elsewhere\n",
        "elsewhere/hidden.py": "",
        "alpha-1.0.data/data/share/alpha/table": "x",
        "alpha-1.0.data/scripts/script": "#!python\nimport alpha.cli\nalpha.cli.main()\n",
    }
    build_wheel(supply(mixed), "alpha", files=files, programs={"show": "alpha.cli:main"})
    mixed.write("job.py", AS_IN_A_VENV)
    outcome = mixed.run("job.py", "-i", "in", "--with", "alpha")
    assert outcome.table == dict.fromkeys(["host0", "host1"], "xxxx xxxx xxxx xxxx")


def test_a_changed_file_in_the_cache_is_sent_again_even_if_its_size_and_time_stay(local):
    build_wheel(supply(local), "alpha", "1.0.7")
    command = (
        "python3 -c 'import alpha, msgspec; print(alpha.VERSION)'"  # msgspec is the host's own
    )
    job = ("-i", "in", "--mapper", command, "--with", "alpha")
    assert local.run(*job).lines == ["1.0.7"]
    [source] = [entry / SITE_PACKAGES / "alpha" / "__init__.py" for entry in entries(local)]

    [bytecode] = source.parent.glob("__pycache__/*")
    bytecode.write_bytes(bytecode.read_bytes().replace(b"1.0.7", b"6.6.6"))
    os.link(source, local.root / "link")  # which moves its ctime, and changes nothing
    assert (local.run(*job).lines, sent(local)) == (["1.0.7"], 0)

    before = source.stat()
    source.write_text(source.read_text().replace("1.0.7", "6.6.6"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert local.run(*job).lines == ["1.0.7"]
    assert sent(local) > 0


def test_two_jobs_at_once_on_hosts_that_share_a_work_folder(make_site):
    site = make_site(2)
    site.configure(work_dir=str(shared := site.work_dirs()[0]), python=sys.executable)
    build_wheel(supply(site), "alpha", files={f"alpha/f{n}": "x" for n in range(300)})
    jobs = [site.spawn("run", "job.py", "-i", "in", "--with", "alpha") for _ in range(2)]
    assert [site.finish(job).table for job in jobs] == [{"host0": "1.0", "host1": "1.0"}] * 2
    assert len(list(shared.glob("*/*"))) == 1


def test_a_cut_transfer_leaves_nothing_that_a_later_job_would_use(make_site):
    site = make_site(1)
    build_wheel(supply(site), "alpha", files={"alpha/blob": os.urandom(20 << 20)})
    job = site.spawn("run", "job.py", "-i", "in", "--with", "alpha")
    wait_for(lambda: list(site.work_dirs()[0].glob("*/uploads/package-*")), "the transfer")
    job.kill()
    job.wait()
    site.write("size.py", JOB.replace("alpha.VERSION", "os.stat(alpha.__path__[0] + '/blob')[6]"))
    assert site.run("size.py", "-i", "in", "--with", "alpha").table == {"host0": str(20 << 20)}
    site.sshmr("clean")
    assert site.leftovers() == []


def test_clean_spares_the_packages_of_a_running_job(local):
    build_wheel(supply(local), "alpha")
    local.run("job.py", "-i", "in", "--with", "alpha")
    began, go = local.root / "began", local.root / "go"
    command = f"touch {began}; until [ -e {go} ]; do sleep 0.05; done; python3 -c 'import alpha'"
    job = local.spawn("run", "-i", "in", "--mapper", command, "--with", "alpha")
    wait_for(began.exists, "the task")
    local.sshmr("clean")
    job.send_signal(signal.SIGINT)
    local.finish(job, status=130)
    assert len(list(local.scratch.glob("sshmr-cache-*/*/lib/python/*/alpha"))) == 1
    go.touch()
    local.sshmr("resume")
    local.sshmr("clean")
    assert local.leftovers() == []


def test_the_cache_drops_what_has_not_been_used(local):
    wheels = supply(local)
    for name in ("alpha", "beta"):
        build_wheel(wheels, name)
    local.run("-i", "in", "--mapper", "cat", "--with", "beta")
    os.utime(*entries(local), (0, 0))
    local.run("job.py", "-i", "in", "--with", "alpha")
    assert [(entry / SITE_PACKAGES / "alpha").exists() for entry in entries(local)] == [True]


def test_a_job_on_this_machine_uses_what_is_installed(local):
    supply(local)
    assert local.run("-i", "in", "--mapper", "pygmentize -l text", "--with", "pygments").lines
    assert local.leftovers() == []


@pytest.mark.parametrize("code", ["import cv2", "def mapper(k, v):\n    import cv2.data"])
def test_a_missing_import_suggests_its_package(local, code):
    local.write("job.py", code)
    local.put(0, "a", "x\n")
    assert "--with opencv-python-headless" in local.run("job.py", "-i", "in", status=None).stderr


def test_a_clients_packages_serve_all_its_jobs(tmp_path, monkeypatch):
    for name, value in only_from(tmp_path / "wheels", tmp_path / "cache").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    build_wheel(tmp_path / "wheels", "alpha")
    for version in ("1.0", "2.0"):
        build_wheel(tmp_path / "wheels", "beta", version)

    def version_of(name):
        return importlib.import_module(name).VERSION

    with sshmr.connect(packages="alpha", slots=1) as client:
        assert client.map_reduce(["alpha"], lambda _, n: [(n, version_of(n))]) == [("alpha", "1.0")]
        for beta in ("1.0", "2.0"):
            found = client.map(version_of, ["alpha", "beta"], packages=[f"beta=={beta}"])
            assert list(found) == ["1.0", beta]
        for text in ("first", "again"):
            files = {"mine/__init__.py": f"VERSION = {text!r}"}
            path = build_wheel(tmp_path / "dist", "mine", files=files)
            assert list(client.map(version_of, ["mine"], packages=[path])) == [text]
        with pytest.raises(sshmr.ItemFailed, match="--with beta"):
            list(client.map(version_of, ["beta"]))
    assert len(list(tmp_path.glob("sshmr-cache-*"))) == 1
    subprocess.run([*SSHMR, "clean"], check=True)
    assert list(tmp_path.glob("sshmr-*")) == []


def test_spark_is_refused_with_its_own_way():
    with pytest.raises(sshmr.UsageError, match=r"(?s)--with does not go.*spark\.archives"):
        sshmr.run(spark="local", shared_input=__file__, packages=["numpy"])
