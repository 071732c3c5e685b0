"""`sshmr run --spark`, and what is refused before Spark starts."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import sshmr
from sshmr.spark.executor import _own_view
from sshmr.store.record import JobRecord
from sshmr.worker import inputs
from sshmr.worker.errors import BadInput
from tests.support.site import wait_for

LINES = {"name": "lines", "encoding": None, "delimiter": None}


def processes_with(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (process / "environ").read_bytes():
                found.append(process.name)
    return found


def test_a_job_from_the_command_line(local, java_environment):
    local.env |= {**java_environment, "SPARK_LOCAL_DIRS": str(local.scratch)}
    local.write("in/a", "".join(f"{n % 10}\n" for n in range(100)))
    mapper = "echo from the mapper >&2; cat"
    job = ("--shared-input", "in", "--mapper", mapper, "--aggregate", "count", "-n", "3")
    outcome = local.sshmr("run", *job, "--spark", "local[2]", "--quiet")
    assert outcome.lines == [f"{n}\t10" for n in range(10)]
    assert outcome.stderr.endswith("\n  stderr  spark: from the mapper\n")
    assert local.leftovers() == []
    wait_for(lambda: not processes_with(f"={local.scratch}\0"), "Spark's processes to end")
    assert not (local.record() / "parts").exists()
    assert "done" in local.sshmr("jobs").stdout.decode()
    assert "from the mapper" in local.sshmr("logs").stdout.decode()


def test_threads_share_the_context_that_one_of_them_starts(local, java_environment):
    local.env |= {**java_environment, "SPARK_LOCAL_DIRS": str(local.scratch)}
    local.write("in", "a\n")
    script = """import concurrent.futures, sshmr
def run(mapper):
    return sshmr.run(mapper=mapper, shared_input="in", reducers=0, spark="local[2]").pairs[0][0]
print(*concurrent.futures.ThreadPoolExecutor().map(run, ["cat", "tr a b"]))"""
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=local.folder, env=local.env) == b"a b\n"
    wait_for(lambda: not processes_with(f"={local.scratch}\0"), "Spark's processes to end")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"input": "a"}, "-i does not go with --spark: Spark chooses where a task runs"),
        ({"upload": "a"}, "--upload does not go"),
        ({"source": "cat a"}, "--source does not go"),
        ({"earlier": "out"}, "--from does not go"),
        ({"keep_remote": True, "output": "out"}, "--keep-remote does not go"),
        ({"incremental": True}, "--incremental does not go"),
        ({"allow_partial": True}, "--allow-partial does not go"),
        ({"slots": 2}, "--slots does not go"),
        ({"speculate": True}, "--speculate does not go"),
        ({"host_timeout": 5}, "--host-timeout does not go"),
        ({"hosts": "web1"}, "Spark's own machines"),
        ({}, "no input"),
    ],
)
def test_options_that_cannot_work_are_refused(options, reason):
    with pytest.raises(sshmr.UsageError, match=reason):
        sshmr.run(spark="local", **options)
    assert JobRecord.all() == []


def test_without_pyspark_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", None)
    with pytest.raises(sshmr.UsageError, match=r"pip install '\.\[spark\]'"):
        sshmr.run(shared_input=__file__, spark="local")


def test_without_java_the_error_says_so(local, java_environment):
    local.env["JAVA_HOME"] = str(local.folder / "absent")
    local.write("a", "x\n")
    outcome = local.sshmr("run", "--shared-input", "a", "--spark", "local", status=2)
    assert "absent/bin/java" in outcome.stderr
    assert "Java 17 or newer" in outcome.stderr


def test_an_executor_may_read_a_copy_but_not_a_replacement(tmp_path):
    def replace(content):
        (tmp_path / "new").write_text(content)
        os.replace(tmp_path / "new", tmp_path / "a")

    replace("one\n")
    [here] = inputs.list_files(["a"], str(tmp_path), LINES)["files"]
    elsewhere = {**here, "identity": "another-kernel:1:2"}
    replace("one\n")
    inputs.check_unchanged(_own_view(elsewhere))
    with pytest.raises(BadInput, match="replaced"):
        inputs.check_unchanged(_own_view(here))
    replace("two\n")
    with pytest.raises(BadInput, match="overwritten"):
        inputs.check_unchanged(_own_view(elsewhere))
