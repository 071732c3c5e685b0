"""What newcomers type by mistake is refused by name, and leaves nothing behind."""

import os
import pty
import shlex
import subprocess

import pytest

from sshmr.cli.run import run
from sshmr.store.record import JobRecord
from tests.support.site import SSHMR

FILES = {"a.log", "b.log", "a.py", "b.py", "job.py", "job", "cluster.yaml"}
SLIPS = {
    # As the shell hands over -i *.log
    "run job.py -i a.log b.log": "the shell expands it: -i 'logs/*'",
    "run -i a.log b.log": "'b.log' belongs to no option",
    "run -i a.py b.py --aggregate count": "'b.py' belongs to no option",
    "run --upload a.log job": "'job' belongs to no option",
    "check -i a.log b.log": "the shell expands",
    "run job.py a.log": "'a.log' belongs to no option",
    "run a.log --aggregate count": "'a.log' belongs to no option",
    "run job.py -": "'-' belongs to no option",
    "run cluster.yaml job.py -i a.log": "'cluster.yaml' belongs to no option",
    "run job.py --env A=1 B=2": "'B=2' belongs to no option",
    "run -i a.log --mapper grep a": "in quotes",
    "run -i a.log --mapper grep -v a": "in quotes",
    "run -i a.log --mapper wc -l": "no such option",
    "run -i a.log --reducer uniq -c": "requires an argument",
    "run -i a.log --mapper python3 a.py": "in quotes",
    "run -i a.log --mapper cat --mapper rev": "--mapper is given twice",
    "run -H 127.0.0.1:1 --hosts=127.0.0.1:2": "--hosts is given twice",
    "run --format csv -i a.log --format jsonl -i b.log": "--format is given twice",
    "run -H 127.0.0.1:1 127.0.0.1:2": "'127.0.0.1:2' belongs to no option",
    "run job.py -i a.log -output=out": "write --output",
    "run job.py -i a.log -o -q": "-o needs a value",
    "run job.py -i a.log ' '": "' ' belongs to no option",
    "run job.py -i a.log -o ''": "--output is empty",
    "run job.py -i a.log --file ''": "--file is empty",
    "run job.py -i ''": "--input is empty",
    "run -i a.log --format raw --encoding utf-16": "leave out --encoding",
    "check cluster.yaml": "see sshmr check --help",
    "report 'my page.html'": "there is no job my page.html",
    "report 20270102-k3f9qm out.html": "'out.html' belongs to no option",
    "logs m00012": "there is no job m00012",
    "rerun m00012": "missing argument 'TASK'",
    "clean ''": "unset variable",
    "-c cluster.yaml run": "options come after its name",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "user").mkdir()
    for name in FILES:
        (folder / name).touch()
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("line", SLIPS)
def test_a_slip_is_refused_by_name(sshmr, folder, line):
    status, stdout, stderr = sshmr(*shlex.split(line))
    assert (status, stdout) == (2, "")
    assert SLIPS[line] in stderr
    assert (set(os.listdir(folder)), JobRecord.all()) == (FILES, [])


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("-i a.log job.py", "job.py"),
        ("job.py -i a.py", "job.py"),
        ("-i '*.py' job.py", "job.py"),
        ("--file a.py job.py --mapper=cat -n1 -n 2", "job.py"),
        ("job -qv -i a.log", "job"),
        ("-i a.log -- -odd.py", "-odd.py"),
        ("--upload - --delimiter - --output=-q", None),
    ],
)
def test_what_is_no_slip_passes(folder, line, script):
    assert run.make_context("run", shlex.split(line)).params["script"] == script


def test_a_removed_folder_is_named(sshmr, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert sshmr("run", "-i", "a")[::2] == (
        2,
        "error: the current folder has been removed\n  next    cd to another\n",
    )


def test_a_pipe_that_the_job_does_not_read_is_pointed_out(make_site):
    site = make_site(1, {"inputs": ["in"]})
    site.put(0, "a", "own\n")
    outcome = site.run(stdin=b"piped\n")
    assert outcome.lines == ["own"]
    assert "only with --upload -; this job reads the inventory's inputs" in outcome.stderr


def test_waiting_for_the_terminal_is_announced(local):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        job = local.spawn("run", "--upload", "-", "-n", 0, stdin=stdin)
        assert b"Ctrl-D ends it" in job.stderr.readline()
        keys.write(b"typed\n\x04\x04")
        assert local.finish(job).lines == ["typed"]


@pytest.mark.parametrize(
    ("line", "status", "stderr"),
    [
        ("jobs 2>&-", 0, ""),
        ("jobs --json >&-", 1, "error: cannot write the result: Bad file descriptor\n"),
        ("check >/dev/full", 1, "error: cannot write the result: No space left on device\n"),
    ],
)
def test_a_closed_or_full_stream_is_no_traceback(local, line, status, stderr):
    command = f"{shlex.join(SSHMR)} {line}"
    done = subprocess.run(command, shell=True, env=local.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (status, "", stderr)
