"""Jobs on a real Spark, with executors in processes of their own."""

import gzip
import json
import os
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest

import sshmr
from sshmr.report.wording import gather_logs
from sshmr.spark.executor import STRIPE_BYTES
from sshmr.store.record import JobRecord
from tests.support import examples
from tests.support.site import wait_for

pytestmark = pytest.mark.xdist_group("spark")


def parts(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.glob("part-*"))}


def lines(folder):
    return b"".join(parts(folder).values()).decode().splitlines()


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize("example", examples.ALL, ids=lambda example: example.source)
def test_example(spark, example, tmp_path):
    source, output = write(tmp_path / "in", example.files), tmp_path / "out"
    spark.run(**example.job(tmp_path), shared_input=source, output=output)
    # tests/jobs/test_examples.py holds sshmr's own workers to the same lines.
    assert sorted(lines(output)) == sorted(example.expected)
    if example.source == "total_sort.py":
        assert lines(output) == example.expected
        assert sum(map(bool, parts(output).values())) > 1


def test_the_output_folder_is_that_of_sshmrs_own_workers(spark, tmp_path):
    rows = b"".join(b"k%d\t%s\xff\r\n" % (n % 977, b"%d" % n * 40) for n in range(50_000))
    source = write(tmp_path / "in", {"a": rows, "b": gzip.compress(b"k1\tpacked"), "c": b""})
    count = 'tee >(echo "reporter:counter:test,lines,$(wc -l)" >&2) | cat; wait'
    job = {"mapper": count, "shared_input": f"{source}/*", "reducers": 2, "memory": "16M"}
    own = sshmr.run(**job, output=tmp_path / "own")
    job["shared_input"] = f"file://{source}/*"
    result = spark.run(**job, output=tmp_path / "out")

    assert parts(result.output) == parts(own.output)
    assert min(map(len, parts(result.output).values())) > STRIPE_BYTES
    assert sorted(os.listdir(result.output)) == sorted(os.listdir(own.output))
    assert result.counters == {"test.lines": 50_001}
    manifest = json.loads((result.output / "_MANIFEST.json").read_text())
    assert manifest.keys() == own.manifest.keys()
    assert [p["sha256"] for p in manifest["parts"]] == [p["sha256"] for p in own.manifest["parts"]]
    assert manifest["shuffles"][0]["sent"] == manifest["shuffles"][0]["received"]
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "own", "state"]
    assert spark.leftovers() == []


def test_functions_with_a_total_order_in_a_later_step(spark, tmp_path):
    source = write(tmp_path / "in", {"a": "".join(f"w{n}\n" * n for n in range(1, 30))})
    steps = [
        sshmr.Step(lambda _, word: [(word, 1)], lambda word, ones: [(word, sum(ones))]),
        sshmr.Step(lambda word, count: [(-count, word)], reducers=2, total_order=True),
    ]
    result = spark.run(steps, shared_input=source)
    assert result.pairs == [(-n, f"w{n}") for n in range(29, 0, -1)]
    assert all(part["records"] for part in result.manifest["parts"])


def test_urls_give_the_records_that_paths_do(spark, tmp_path):
    large = b"".join(b"%d %s\r\n" % (n % 7, "é".encode() * 500) for n in range(9000)) + b"last"
    files = {
        "large": large,
        "odd, [name]*": b"\xef\xbb\xbfnot\xffutf-8\rsecond\n",
        "packed": gzip.compress(b"one\ntwo\n"),
        "empty": b"",
        "_hidden": b"no\n",
    }
    source = write(spark.store / "mixed", files)
    beside = write(tmp_path / "in", {"beside": "one\n"})
    mapper = 'cut -d" " -f1 | sed "s/^/${mapreduce_map_input_file##*\\/} /"'
    job = {"mapper": mapper, "aggregate": "count", "memory": "16M", "split": True}
    result = spark.run(**job, shared_input=["viewfs://test/store/mix*", beside])
    assert result.pairs == sshmr.run(**job, shared_input=[source, beside]).pairs
    assert len(result.pairs) == 12
    read = {entry["path"]: entry["records"] for entry in result.manifest["inputs"]}
    assert read["viewfs://test/store/mixed/large"] == 9001

    write(source, {"large": b"\xff" + large})
    with pytest.raises(sshmr.JobFailed, match="not clean UTF-8"):
        spark.run(**job, shared_input="viewfs://test/store/mixed/large")
    assert gather_logs(record := JobRecord.find(None), record.history())[0].message
    with pytest.raises(sshmr.UsageError, match="no file matches viewfs"):
        spark.run(shared_input="viewfs://test/store/absent")
    with pytest.raises(sshmr.UsageError, match='No FileSystem for scheme "nosuch"'):
        spark.run(shared_input="nosuch:///file")


def test_a_command_sees_whole_files_unless_they_may_be_cut(spark, tmp_path):
    source = write(spark.store / "whole", {"a": ("x" * 999 + "\n") * 9000})
    job = {"mapper": "wc -l", "reducers": 0, "memory": "16M"}
    for place in (source, "viewfs://test/store/whole"):
        assert spark.run(**job, shared_input=place).pairs == [("9000", "")]
    by_lines = spark.run(**job, shared_input=source, split_lines=5000)
    assert by_lines.pairs == [("5000", ""), ("4000", "")]
    with pytest.raises(sshmr.JobFailed, match="cannot collect"):
        spark.run(mapper="touch $SSHMR_OUTPUT_DIR/a", shared_input=source, output=tmp_path / "out")


def test_a_failure_shows_the_users_own_words(spark, tmp_path):
    source = write(tmp_path / "in", {"a": "1\nx\n"})
    code = "def mapper(path, line):\n    print('saw', line)\n    yield int(line), 1\n"
    job = write(tmp_path, {"job.py": code}) / "job.py"
    ran = tmp_path / "reduced"
    with pytest.raises(sshmr.JobFailed) as failed:
        spark.run(job, reducer=f"touch {ran}", shared_input=source, output=tmp_path / "out")
    text = str(failed.value)
    for wanted in ("the mapper failed", "3 attempts", "in/a, line 2", "yield int(line), 1"):
        assert wanted in text
    assert "org.apache" not in text
    assert sorted(os.listdir(tmp_path)) == ["in", "job.py", "state"]
    record = JobRecord.find(None)
    assert record.status().state == "failed"
    assert [entry.log for entry in record.history()] == ["saw 1\nsaw x\n"] * 3

    job.write_text("import msgspec\n")
    with pytest.raises(sshmr.UsageError, match=r"(?s)module msgspec.*on Spark's executors"):
        spark.run(job, shared_input=source)
    with pytest.raises(sshmr.UsageError, match="already has a SparkContext"):
        sshmr.run(shared_input=source, spark="local")


def test_sparks_own_failure_is_one_line(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(spark.context, "pythonExec", str(tmp_path / "absent"))
    with pytest.raises(sshmr.JobFailed, match="Spark could not finish") as failed:
        spark.run(shared_input=__file__)
    assert "Cannot run program" in failed.value.details["cause"]
    assert "\n" not in failed.value.details["cause"]


def test_a_retried_task_counts_once(spark, tmp_path):
    source = write(tmp_path / "in", {"a": "b\na\n"})
    mapper = f"echo reporter:counter:test,runs,1 >&2; cat; ! mkdir {tmp_path}/once"
    result = spark.run(mapper=mapper, shared_input=source, reducers=0, output=tmp_path / "out")
    assert lines(result.output) == ["b", "a"]
    assert result.counters == {"test.runs": 1}
    assert result.manifest["tasks"]["failed_attempts"] == 1
    assert [won.task for won in JobRecord.find(result.job_id).facts()] == ["m00000"]


# The reducer on the map's executor kills it, once the other reducer holds its own input.
LOSES_AN_EXECUTOR = """
import os, pathlib, signal, time, sshmr
notes = pathlib.Path(os.environ["NOTES"])

def executor():
    pid = os.getpid()
    while b"CoarseGrainedExecutorBackend" not in pathlib.Path(f"/proc/{pid}/cmdline").read_bytes():
        pid = int(pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return str(pid)

def mapper(path, line):
    sshmr.count("lines")
    with open(notes / "mapped", "a") as mapped:
        print(executor(), file=mapped)
    yield from ((key, os.getpid() if os.environ["VARIES"] else 0) for key in range(20))

def reducer(key, values):
    first = (notes / "mapped").read_text().split()[0]
    (notes / f"reducing-{executor()}").touch()
    while len(list(notes.glob("reducing-*"))) < 2:
        time.sleep(0.02)
    if executor() == first:
        os.kill(int(first), signal.SIGKILL)
        signal.pause()
    yield key, sum(values)
"""


@pytest.mark.parametrize("varies", ["yes", ""], ids=["unrepeatable", "repeatable"])
def test_a_lost_executor_gives_the_exact_answer_or_none(spark, tmp_path, varies):
    source = write(tmp_path / "in", {"a": "x\n"})
    job = write(tmp_path, {"job.py": LOSES_AN_EXECUTOR}) / "job.py"
    options = {"shared_input": source, "reducers": 2, "output": tmp_path / "out"}
    options["env"] = {"NOTES": str(tmp_path), "VARIES": varies}
    if varies:
        with pytest.raises(sshmr.JobFailed, match="the two runs differ"):
            spark.run(job, **options)
        assert not (tmp_path / "out").exists()
    else:
        result = spark.run(job, **options)
        assert Counter(lines(result.output)) == Counter(f"{key}\t0" for key in range(20))
        assert result.counters == {"lines": 1}
    assert len((tmp_path / "mapped").read_text().split()) == 2
    wait_for(lambda: not spark.leftovers(), "the lost task's folder to go")


def test_ctrl_c_stops_the_job_and_spares_the_context(spark, tmp_path):
    source, note = write(tmp_path / "in", {"a": "x\n"}), tmp_path / "pid"

    def interrupt():
        wait_for(lambda: note.exists() and note.read_text(), "the mapper to start", 200)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(sshmr.Interrupted):
        mapper = f"echo $$ >{note}; exec sleep 1000"
        spark.run(mapper=mapper, shared_input=source, output=tmp_path / "out")
    wait_for(lambda: not Path("/proc", note.read_text().strip()).exists(), "the mapper to end")
    wait_for(lambda: not spark.leftovers(), "the task's folder to go")
    assert sorted(os.listdir(tmp_path)) == ["in", "pid", "state"]
    status = JobRecord.find(None).status()
    assert (status.state, status.resumable) == ("interrupted", False)
    assert spark.context.parallelize([1, 2], 1).sum() == 3


@pytest.mark.parametrize("by_url", [False, True])
def test_older_files_bad_records_and_paths(spark, by_url):
    (folder := spark.store / f"logs-{by_url}").mkdir()
    (folder / "new.json").write_text('banner\n{"a": 1}\n')
    (folder / "old.json").write_text('{"a": 2}\n')
    os.utime(folder / "old.json", (0, 1))
    source = f"viewfs://test/store/{folder.name}" if by_url else folder
    job = {"shared_input": source, "modified_since": "1h", "reducers": 0}
    manifest = spark.run(**job, format="jsonl", skip_bad=True).manifest
    assert (manifest["older_files"], manifest["skipped"]) == (1, {"bad_records": 1})
    assert [entry["records"] for entry in manifest["inputs"]] == [1]
    named = spark.run(**job, format="path", mapper='basename "$1"; head -n1 "$1"')
    assert [key for key, _ in named.pairs] == ["new.json", "banner"]
