"""A command means the same on every host as it does in a shell."""

import gzip
import shutil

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
def german(german_locale):
    """The variables of a login whose locale has a decimal comma."""
    return f"export LOCPATH={german_locale} LANG=de_DE.UTF-8 LC_NUMERIC=de_DE.UTF-8"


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


def test_stderr_is_shown_folded_and_capped_even_when_quiet(make_site):
    site = make_site(2)
    for number in range(4):
        site.put(number % 2, str(number), "a\n")
    job = ("-i", "in", "-q", "--mapper")
    done = site.run(*job, r"nosuchtool; printf '\33[2J\n' >&2; echo reporter:status:x >&2")
    assert "node[1-2]: sh: line 1: nosuchtool: command not found  (4 times)" in done.stderr
    assert "\\x1b[2J" in done.stderr
    assert "reporter" not in done.stderr
    noisy = site.run(*job, "seq 100000 >&2").stderr
    assert len(noisy.splitlines()) < 20
    assert "100000" in noisy
    assert "sshmr logs" in noisy
    assert site.run(*job, "cat").stderr == ""


def test_a_reused_map_repeats_its_stderr(local):
    local.put(0, "a", "a\n")
    for _ in range(2):
        done = local.run("-i", "in", "--incremental", "--mapper", "nosuchtool; true")
        assert "nosuchtool: command not found" in done.stderr
    assert local.manifest()["tasks"]["cached_maps"] == 1


def test_the_summary_names_a_job_file_that_may_have_been_meant_for_file(local):
    local.put(0, "a", "a\n")
    local.write("a.py", "")
    job = local.write("b.py", "def mapper(path, line): yield line, 1")
    assert str(job) in local.run("-i", "in", "--file", "a.py", "b.py").stderr


def test_computing_is_progress_and_waiting_is_not(local):
    local.put(0, "a", "a\n")
    job = ("-i", "in", "--task-timeout", 2, "--retries", 0, "--mapper")
    busy = "timeout 4 sh -c 'while :; do :; done'; cat"
    assert local.run(*job, busy).lines == ["a"]
    assert "no progress" in local.run(*job, "sleep 600", status=1).stderr


def test_a_rehearsal_has_the_variables_of_a_real_task(local):
    local.put(0, "a", "a\n")
    names = f"env | grep -iE '^(map|sshmr_|tmpdir|lang)' | cut -d= -f1 | sort >{local.root}/$SEEN"
    for seen, options in [("real", ()), ("rehearsed", ("--sample", 1))]:
        local.sshmr("run", "-i", "in", "--mapper", names, "--env", f"SEEN={seen}", *options)
    assert "mapreduce_task_id\n" in (real := (local.root / "real").read_text())
    assert (local.root / "rehearsed").read_text() == real


def test_every_command_may_read_its_input_in_steps(local):
    numbers = "".join(f"{n:07}\n" for n in range(100_000)).encode()
    local.put(0, "a", numbers)
    local.put(0, "b.gz", gzip.compress(numbers))
    steps = "{ head -n1; cat; }"
    job = ("--mapper", steps, "--combiner", steps, "--reducer", "head -n1 >/dev/null; wc -l")
    assert local.run("-i", "in", "--split", "-n", 1, *job).lines == ["199999"]
    assert local.manifest()["tasks"]["maps"] > 2


def test_a_task_sees_what_was_shipped_and_nothing_else(local):
    local.put(0, "a", "a\n")
    local.write("side/deep/b", "b\n")
    local.write("c", "c\n")
    look = 'ls -A; ls -A "$TMPDIR"; grep -r . | sort; find side -type f'
    done = local.run("-i", "in", "--file", "side", "--file", "c", "-n", 0, "--mapper", look)
    assert done.lines == ["c", "side", "c:c", "side/deep/b:b", "side/deep/b"]
