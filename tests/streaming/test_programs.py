"""How programs start, what they find around them, and what happens when they fail."""

import io
import re
import tarfile
import zipfile

import pytest

from sshmr.streaming.translation import Arguments, translate


def tar_of(*members):
    """Each member is a name with bytes, or with a link's type and target."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name, body in members:
            info = tarfile.TarInfo(name)
            if isinstance(body, bytes):
                info.size, info.mode = len(body), 0o755
                tar.addfile(info, io.BytesIO(body))
            else:
                info.type, info.linkname = body
                tar.addfile(info)
    return content.getvalue()


def zip_of(name, body):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, body)
    return content.getvalue()


def test_no_shell_reads_the_command(hadoop):
    result = hadoop(r"""-mapper "printf '%s\n' $HOME * 'a b' | #c \d" -reducer NONE""", "")
    assert result.data == b"$HOME\t\n*\t\na b\t\n|\t\n#c\t\n\\d\t\n"
    assert "sh -c" in hadoop("-mapper 'cat | sort'", "a\n", status=1).stderr


def test_shipped_files_and_archives_are_in_the_tasks_folder(hadoop, local):
    local.write("src/sort", "cat a b c d/e t/bin/link t/hard z.jar/x/y old/x/y; t/bin/run")
    local.write("src/reduce.R", "#!/bin/sh\ncat")
    for name in ("a", "long", "uri", "folder/e"):
        local.write(name, f"{name}\n")
    members = [
        ("./bin/link", (tarfile.SYMTYPE, "../data")),
        ("data", b"tarred\n"),
        ("hard", (tarfile.LNKTYPE, "data")),
        ("bin/run", b"#!/bin/sh\necho ran"),
    ]
    local.write("t.tgz", tar_of(*members))
    local.write("z.jar", zip_of("x/y", "zipped\n"))
    result = hadoop(
        f"-files a,long#b,folder#d -cacheFile file://{local.folder}/uri#c -archives t.tgz#t,z.jar"
        " -cacheArchive z.jar#old -file src/sort src/reduce.R -mapper sort -reducer src/reduce.R",
        "",
    )
    assert result.data.split() == b"a folder/e long ran tarred tarred uri zipped zipped".split()


@pytest.mark.parametrize("kind", ["parent", "absolute", "link", "links", "hard", "zip", "text"])
def test_an_archive_stays_inside_its_folder(hadoop, local, kind):
    outside = local.write("outside/kept", "kept").parent
    climbing = "../" * 30 + f"{outside}/new"
    exit_link = ("exit", (tarfile.SYMTYPE, str(outside)))
    archives = {
        "parent": tar_of((climbing, b"x")),
        "absolute": tar_of((f"{outside}/new", b"x")),
        "link": tar_of(exit_link, ("exit/kept", b"x")),
        "links": tar_of(exit_link, ("exit/new", (tarfile.SYMTYPE, "x"))),
        "hard": tar_of(("copy", (tarfile.LNKTYPE, f"{outside}/kept"))),
        "zip": zip_of(climbing, "x"),
        "text": b"no archive",
    }
    local.write("bad", archives[kind])
    assert "cannot unpack the archive bad" in hadoop("-archives bad", "a\n", status=3).stderr
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "kept"}


def test_variables_and_counters(hadoop, local):
    local.write("show", "echo reporter:counter:g,n,2 >&2; cat; env | sed s/^/$1:/")
    result = hadoop(
        "-file show -mapper 'show m' -reducer 'show r' -cmdenv 'A=b c=d' -cmdenv EMPTY="
        " -D my.own-setting=1 -D mapred.job.name=first -D mapreduce.job.name=second",
        "x\n",
    )
    seen = dict(re.findall(r"^([mr]:\w+)=(.*)\t$", result.data.decode(), re.MULTILINE))
    job = result.manifest["job"].replace("-", "_")
    expected = {
        "m:A": "b c=d",
        "r:EMPTY": "",
        "r:my_own_setting": "1",
        "m:mapreduce_job_name": "second",
        "m:mapred_job_name": "second",
        "m:mapred_reduce_tasks": "1",
        "m:mapreduce_map_input_file": str(local.folder / "input0"),
        "m:map_input_length": "2",
        "m:mapred_job_id": f"job_{job}",
        "m:mapreduce_task_id": f"task_{job}_m_000000",
        "r:mapred_tip_id": f"task_{job}_r_000000",
        "r:mapred_task_partition": "0",
        "m:mapreduce_task_ismap": "true",
        "r:mapred_task_is_map": "false",
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert re.fullmatch(rf"attempt_{job}_r_000000_\d+", seen["r:mapred_task_id"])
    assert result.manifest["counters"] == {"g.n": 4}
    assert "ignored" not in result.stderr


def test_side_files_are_not_lost_in_silence(hadoop):
    line = """-mapper 'sh -c "touch $mapreduce_task_output_dir/side"'"""
    assert "does not collect" in hadoop(line, "", status=1).stderr


@pytest.mark.parametrize(
    ("line", "attempts"),
    [("", 4), ("-D mapreduce.map.maxattempts=1", 1), ("-D mapred.map.max.attempts=2", 2)],
)
def test_a_failing_task_is_tried_so_often(hadoop, local, line, attempts):
    tally = local.folder / "tally"
    result = hadoop(f"""{line} -mapper 'sh -c "echo >> {tally}; exit 7"'""", "", status=1)
    assert tally.read_text() == "\n" * attempts
    assert "status 7" in result.stderr
    assert not result.folder.exists()


def test_a_status_may_be_accepted_but_a_missing_program_never(hadoop):
    lenient = "stream.non.zero.exit.is.failure=false"
    assert lenient in hadoop("-mapper 'grep b'", "a\n", status=1).stderr
    assert hadoop(f"-D {lenient} -mapper 'grep b'", "a\n").parts == {"part-00000": b""}
    assert "no program absent.py" in hadoop(f"-D {lenient} -mapper absent.py", "", status=1).stderr


def test_a_silent_task_times_out_and_one_that_reports_its_status_does_not(hadoop, local):
    line = "-D mapreduce.task.timeout=4000 -D mapreduce.map.maxattempts=1"
    assert "progress" in hadoop(f"{line} -mapper 'sleep 600'", "", status=1).stderr
    local.write("busy", "for n in $(seq 30); do echo reporter:status:$n >&2; sleep 0.2; done; cat")
    assert hadoop(f"{line} -file busy -mapper busy", "a\n").data == b"a\t\n"


@pytest.mark.parametrize(
    ("setting", "field", "value"),
    [
        ("mapreduce.reduce.maxattempts=6", "retries", 5),
        ("mapred.reduce.max.attempts=2", "retries", 1),
        ("mapred.task.timeout=1500", "task_timeout", 1.5),
        ("mapreduce.task.timeout=0", "task_timeout", 0),
    ],
)
def test_limits_reach_the_job(tmp_path, setting, field, value):
    job, ignored = translate(Arguments(["-input", "i", "-output", f"{tmp_path}/o", "-D", setting]))
    assert (getattr(job, field), ignored) == (value, [])
