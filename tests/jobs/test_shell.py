"""A command means the same on every host as it does in a shell."""

import shutil
import subprocess

import pytest

from tests.support.tiers import require


def test_a_host_with_only_busybox(make_site):
    require("shells", busybox := shutil.which("busybox"), "install busybox")
    site = make_site(1)
    tools = site.root / "tools"
    tools.mkdir()
    for name in ("sort", "head", "cut", "grep"):
        (tools / name).symlink_to(busybox)
    site.put(0, "a", "".join(f"{n}\n" for n in range(100_000)))
    job = ("-i", "in", "--env", f"PATH={tools}", "--retries", 0, "--mapper")
    assert site.run(*job, "sort | head -1 && grep x | cut -f1").lines == ["0"]
    assert "status 127" in site.run(*job, "nosuchtool | cut -f1", status=1).stderr


@pytest.fixture
def german(tmp_path):
    """The variables of a login whose locale has a decimal comma."""
    made = ["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"]
    require("shells", subprocess.run(made).returncode == 0, "install locales")
    return f"export LOCPATH={tmp_path}:/usr/lib/locale LANG=de_DE.UTF-8 LC_NUMERIC=de_DE.UTF-8"


def test_every_host_has_one_utf8_locale_unless_env_sets_another(make_site, german):
    site = make_site(2)
    site.cluster.servers[0].login_script = german
    site.cluster.servers[0].restart()
    for host in range(2):
        site.put(host, "a", "r 1.5\nr 1.25\n")
    job = ("-i", "in", "--aggregate", "sum", "--mapper")
    total = """mawk '{ s += $2 } END { print "r\\t" s }'; printf 'c\\t'; printf é | wc -m"""
    assert site.run(*job, total).table == {"r": "5.5", "c": "2"}
    assert site.run(*job, total, "--env", "LANG=C").table == {"r": "5.5", "c": "4"}
    assert site.run(*job, total, "--env", "LANG=de_DE.UTF-8").table["r"] == "4.75"


def test_a_missing_program_shows_the_path_and_the_advice_works(make_site):
    site = make_site(1)
    site.put(0, "a", "a\n")
    server = site.cluster.servers[0]
    site.write(server.home / "tools" / "mine", "#!/bin/sh\nrev\n").chmod(0o755)
    job = ("-i", "in", "--retries", 0, "--mapper", "mine")
    error = site.run(*job, status=1).stderr
    assert f"{server.bin_dir}:/usr/bin:/bin" in error
    assert "--env 'PATH=FOLDER:$PATH'" in error
    assert site.run(*job, "--env", "PATH=~/tools:$PATH").lines == ["a"]


def test_a_job_file_imports_from_pythonpath(local):
    local.put(0, "a", "a\n")
    library = local.write("library/mine.py", "N = 7").parent
    job = local.write("job.py", "import mine\ndef mapper(path, line): yield line, mine.N")
    assert local.run(job, "-i", "in", "--env", f"PYTHONPATH={library}").table == {"a": "7"}
