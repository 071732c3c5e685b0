"""--since and --until give what reading everything and filtering gives."""

import gzip
import json
import os
import random
import time
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

import sshmr
from sshmr.worker.inputs import SplitReader, list_files
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.logs.record_times import RecordTimes

ZONE = ZoneInfo("America/New_York")
END = datetime(2026, 3, 8, 8, tzinfo=timezone.utc)  # an hour after the clocks went forward
WRITERS = [
    lambda t, n: f"{t.astimezone(ZONE):%Y-%m-%d %H:%M:%S},000 INFO n={n}",
    lambda t, n: f"{t.astimezone(ZONE):%b %e %H:%M:%S} web app[1]: n={n}",
    lambda t, n: f"fe80::12:34 - - [{t.astimezone(ZoneInfo('Asia/Kolkata')):%d/%b/%Y:%T %z}] n={n}",
    lambda t, n: json.dumps({"due": "2001-01-01 10:00", "ts": t.timestamp() * 1000, "m": f"n={n}"}),
    lambda t, n: f'msg="was time=2001-01-01T10:00:00Z" time={t.isoformat()} n={n}',
]


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    monkeypatch.setenv("TZ", ZONE.key)
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def make_log(draw, path, shape, count=9000):
    """Returns each line with its record's time."""
    times = [END - timedelta(seconds=20 * n) for n in reversed(range(count))]
    if shape == "late":
        times = [t - timedelta(seconds=draw.randrange(900) * (draw.random() < 0.05)) for t in times]
    elif shape == "backlog":
        start = draw.randrange(count // 2)
        times[-20:-20] = times[start : start + draw.randrange(50, count // 3)]
    elif shape == "joined":
        times = times[::3] + times[1::3] + times[2::3][: -draw.randrange(1, 900)]
    writers, lines = draw.sample(WRITERS, draw.choice([1, 1, 3])), []
    for n, when in enumerate(times):
        lines.append((draw.choice(writers)(when, n) + " " * 30, when))
        trace = [f"\tat Frame{n}.java:12:34", '  "due": "2001-01-01T10:00:00Z",']
        trace.append("SEVERE: token expired 2001-01-01 10:00:00")
        trace.append("subprocess.TimeoutExpired: it was due at 2001-01-01 10:00:00")
        trace.append("[parameters: (1, '2001-01-01 10:00:00.000000+02:00')]")
        lines += [(line, when) for line in trace * 13 * (draw.random() < 0.02)]
    content = "".join(f"{line}\n" for line, _ in lines).encode()
    path.write_bytes(gzip.compress(content, 1) if shape == "packed" else content)
    os.utime(path, (END.timestamp(),) * 2)
    return lines


@pytest.mark.parametrize("shape", ["sorted", "late", "backlog", "joined", "packed"])
def test_any_cut_of_any_log(tmp_path, shape):
    for seed in range(4):
        draw = random.Random(f"{shape}{seed}")
        lines = make_log(draw, tmp_path / "log", shape)
        since = END - timedelta(seconds=20 * draw.randrange(30, 600))
        until = since + timedelta(minutes=draw.choice([9, 9000]))
        options = {"name": "lines", "since": since.timestamp(), "until": until.timestamp()}
        (file,) = list_files(["log"], str(tmp_path), options)["files"]
        assert ("skipped" in file) == (shape in ("sorted", "late")) or shape in ("backlog", "late")
        cuts = sorted(draw.sample(range(file["size"]), 9)) if file["splittable"] else []
        found = []
        for start, end in zip([0, *cuts], [*cuts, file["size"]], strict=True):
            reader = SplitReader({"file": file, "start": start, "end": end}, options)
            found += [line for batch in reader.batches() for line in batch]
        assert found == [line for line, when in lines if since <= when < until], seed


def test_each_interface_agrees(local):
    draw, since = random.Random(1), END - timedelta(minutes=70)
    logs = {name: make_log(draw, local.folder / f"{name}.log", name) for name in ("sorted", "late")}
    os.utime(local.write("old.log", "no stamp\n"), (0, 0))
    wanted = [
        (when, str(local.folder / f"{name}.log"), number, line)
        for name, lines in logs.items()
        for number, (line, when) in enumerate(lines, 1)
        if when >= since
    ]
    local.env["TZ"] = ZONE.key
    window = "--since", since.isoformat()
    shown = [f"local:{path}:{number}:{line}" for _, path, number, line in sorted(wanted)]
    assert local.sshmr("grep", *window, "--sort", "time", "n=", "*.log").lines == shown
    assert sorted(local.sshmr("grep", *window, "", "*.log").lines) == sorted(shown)
    assert len(local.run(*window, "-i", "*.log", "--mapper", "cat").lines) == len(wanted)
    manifest = local.manifest()
    assert manifest["older_files"] == 1 and manifest["older_bytes"] > 500_000
    query = f"select time, unnest(split(message, chr(10))) from read_log('{local.folder}/*.log')"
    rows = sshmr.sql(query, since=since).rows
    assert sorted(rows) == sorted((when, line) for when, _, _, line in wanted)
    os.utime(local.folder / "old.log")
    failed = local.run(*window, "-i", "*.log", "--mapper", "cat", status=1)
    assert "no time stamp" in failed.stderr and "old.log" in failed.stderr


def test_a_syslog_of_several_years(tmp_path):
    days = ["Mar  8", "Jul  1", "Nov  1", "Feb  1", "Mar  8"]
    (log := tmp_path / "log").write_text("".join(f"{d} 01:00:00 h a: {d}\n" for d in days))
    os.utime(log, (END.timestamp(),) * 2)
    for table in ("read_log", "read_syslog"):
        query = f"select year(time) from {table}('{log}')"
        assert sshmr.sql(query, since="2026-03-01").rows == [(2026,)]
        assert sshmr.sql(query, until="2025-06-01").rows == [(2025,)]


@pytest.mark.parametrize(
    "line",
    [
        "2026/03/07 10:00:00 [error] 7#7: upstream timed out at 2020-01-01 00:00:00",
        "[Sat Mar 07 10:00:00.000000 2026] [core:error]",
        "Sat Mar  7 15:00:00 UTC 2026 backup",
        "\x1b[2m2026-03-07T15:00:00.000Z\x1b[0m INFO",
        "1:M 07 Mar 2026 10:00:00.000 * Ready",
        "Mar 07, 2026 10:00:00 AM org.apache.Catalina start",
        "I0307 10:00:00.000000 1 main.go:12] up",
        "<13>1 2026-03-07T16:00:00+01:00 h a - - - up",
        "1772895600.000 12 ::1 TCP_MISS/200",
        "type=LOGIN msg=audit(1772895600.000:7): pid=1",
        "03/07/2026 10:00:00 which cannot be July yet",
        '{"t":{"$date":"2026-03-07T15:00:00.000+00:00"}}',
        '{"__REALTIME_TIMESTAMP":"1772895600000000"}',
        '{"Time":1772895600000000000}',
        "Sat  7 Mar 15:00:00 UTC 2026 backup",
        "[07-Mar-2026 16:00:00 Europe/Berlin] PHP Warning: x",
        "2026-03-07 23:00:00 GMT+8 up",
        "Mar 7, 2026, 10:00:00\u202fAM up",
        "2026-03-07 10:00:00 +12ms",
        "2026-03-07 17:00:00:000 +0200 up",
        'date=2026-03-07 time=17:00:00 tz="+0200"',
        "2026-03-07, 3:00:00 p.m. UTC",
        "1772895600000000 ::1 GET /",
        '::1 "GET /?from=2020-01-01T00:00:00Z" [07/Mar/2026:15:00:00 +0000]',
        "time=07/Mar/2026:20:30:00 +0530 uri=/",
        " INFO [main] 2026-03-07 10:00:00,000 up",
        "date=2026-03-07 time=10:00:00 action=deny",
        "2026-03-07 16:00:00 (CET) up",
        '{"": "2020-01-01T00:00:00Z", "ts": "2026-03-07T15:00:00Z"}',
        "{'level': 'INFO', 'time': '2026-03-07 10:00:00'}",
        '{"ts": "1700000000.000100", "timestamp": "2026-03-07T15:00:00Z"}',
        '{"time": "2026-06-01T19:00:00", "timestamp": "2026-03-07T15:00:00Z"}',
        '{"@timestamp": "2026-03-07T15:00:09Z", "time": "2026-03-07T15:00:00Z"}',
    ],
)
def test_spellings(line):
    times = RecordTimes(int(END.timestamp()) * 10**9)
    assert times.of(line.encode()) == times.of(line.encode()) == 1772895600 * 10**6


def test_a_messages_time_does_not_replace_the_loggers():
    times = RecordTimes(int(END.timestamp()) * 10**9)
    own = b'"asctime": "2026-03-07T15:00:00Z"'
    for line in b"{%s}" % own, b'{%s, "time": "2026-03-07T17:00:00Z"}' % own:
        assert times.of(line) == 1772895600 * 10**6


@pytest.mark.parametrize(
    "line", [b"01/02/2026 10:00:00", b"2026-03-07 10:00:00 IST", b"2026-03-07 10:00:00,1-1130-INFO"]
)
def test_an_unclear_stamp_is_refused(line):
    with pytest.raises(Malformed):
        RecordTimes(int(END.timestamp()) * 10**9).of(line)


def test_a_window_takes_the_time_of_a_log_format(tmp_path):
    (log := tmp_path / "log").write_text("h/a?t=2020-01-01T00:00:00Z 1772895600.000\nh/b 1.000\n")
    table = f"read_access_log('{log}', log_format := '$host$uri$is_args$args $msec')"
    log.write_text(log.read_text().replace(" 1.000", " 1572895600.000"))
    rows = sshmr.sql(f"select host, uri, args from {table}", since="2026-01-01").rows
    assert rows == [("h", "/a", "t=2020-01-01T00:00:00Z")]


def test_the_rest_of_a_record_that_a_rotation_has_cut(local):
    local.write("log", "java.lang.OutOfMemoryError\n2026-03-07T15:00:00Z next\n")
    assert local.sshmr("grep", "--since", "2026-03-01", "Memory", "log").lines
    local.sshmr("grep", "--since", "2026-03-09", "Memory", "log", status=1)


def test_lines_that_end_only_in_cr(local):
    old, new = "2020-01-01T00:00:00Z old", "2026-03-07T15:00:00Z new"
    log, since = local.write("log", f"{old}\r{new}\r{old}\r"), ("--since", "2026-03-01")
    assert local.sshmr("grep", *since, "Z", "log").lines == [f"local:{log}:2:{new}"]
    timeline = local.sshmr("grep", "--sort", "time", "Z", "log").lines
    assert timeline == [f"local:{log}:{line}" for line in (f"1:{old}", f"3:{old}", f"2:{new}")]
    assert local.run(*since, "-i", "log", "--format", "raw", "--mapper", "cat").lines == [new]
    assert sshmr.sql(f"select message from read_log('{log}')", since=since[1]).rows == [(new,)]
    local.write("log", f"{old}\r{new}\r\n")
    assert "end in CR" in local.run(*since, "-i", "log", "--mapper", "cat", status=1).stderr
