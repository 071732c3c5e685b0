"""The tables of lines, on the oddities that real logs have."""

import os
from datetime import datetime, timedelta, timezone

import pytest

from sshmr.worker.errors import BadInput

UTC = timezone.utc
HEAD = b"10.0.0.1 - - [02/Mar/2026:10:00:01 +0130] "
GET = ("GET", "/a", "HTTP/1.1")
NO_REQUEST = (None, None, None)
ACCESS_LINES = {
    b'"GET /a HTTP/1.1" 200 5': (*GET, 200, 5, None, None, None),
    b'"GET /a HTTP/1.1" 304 - "-" "curl/8 (x; y)"': (*GET, 304, None, None, "curl/8 (x; y)", None),
    b'"GET /a HTTP/1.1" 200 5 "r" "a" 0.3 "x y"': (*GET, 200, 5, "r", "a", '0.3 "x y"'),
    b'"GET /a HTTP/1.1" 200 5 0.3 "r" "a"': (*GET, 200, 5, None, None, '0.3 "r" "a"'),
    b'"GET /a HTTP/1.1" 200 5 "r" "cut off': (*GET, 200, 5, "r", "cut off", None),
    b'"GET /a HTTP/1.1" 200 5 "r" "say \\"hi\\" \\\\"': (*GET, 200, 5, "r", 'say "hi" \\', None),
    b'"GET /a HTTP/1.1" 200 5 "r" "caf\xe9\x01\r."': (*GET, 200, 5, "r", "caf\\xe9\x01\r.", None),
    b'"-" 408 - "-" "-"': (*NO_REQUEST, 408, None, None, None, None),
    b'"" 400 0 "" ""': (*NO_REQUEST, 400, 0, None, None, None),
    b'"\\x16\\x03 \\x01 \xff" 400 9 "-" "-"': (*NO_REQUEST, 400, 9, None, None, None),
    b'"GET /a b\\" 500 1 c HTTP/1.0" 200 5': (
        "GET",
        '/a b" 500 1 c',
        "HTTP/1.0",
        200,
        5,
        None,
        None,
        None,
    ),
    b'"GET /" 200 5': ("GET", "/", None, 200, 5, None, None, None),
}


def test_access_log(ask):
    content = b"".join(HEAD + line + b"\r\n" for line in ACCESS_LINES)
    content += b'\n::1 - Ann Lee [02/Mar/2026:10:00:01 -0000] "GET /a HTTP/1.1" 200 5'
    *rows, last = ask("from read_access_log('log')", {"log": content})
    assert [row[3:] for row in rows] == list(ACCESS_LINES.values())
    assert {row[:3] for row in rows} == {
        ("10.0.0.1", None, datetime(2026, 3, 2, 8, 30, 1, tzinfo=UTC))
    }
    assert last[:2] == ("::1", "Ann Lee")


def test_a_bad_line_is_found_whatever_the_query_selects(ask):
    good = HEAD + b'"GET /a HTTP/1.1" 200 5\n'
    files = {"log": good * 5000 + b"www:80 " + good + good * 10 + HEAD + b'"GET /a\n'}
    query = "select count(*) from read_access_log('log') where status = 200"
    with pytest.raises(BadInput, match="not in the common or combined") as caught:
        ask(query, files, cuts=3)
    assert caught.value.details["input"].endswith("log, line 5,001")
    assert ask(query, skip_bad=True, cuts=3) == [(5010,)]
    assert sum(reader.skipped["bad_records"] for reader in ask.last.readers) == 2
    assert sum(reader.records for reader in ask.last.readers) == 5010


def test_syslog_across_new_year_in_the_hosts_own_zone(ask, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    (tmp_path / "log").write_text(
        "Feb 29 12:00:00 db1 -- MARK --\n"
        "Dec 31 23:59:59 db1 postfix/smtpd[42]: to: x[1]: y\n"
        "Jan  1 00:00:01 db1 kernel: [ 1.5] up\n"
        "2026-01-01T00:00:02.5+01:00 db2 cron[7]:\n"
    )
    os.utime(tmp_path / "log", (0, datetime(2026, 1, 1, tzinfo=UTC).timestamp()))
    tokyo = timezone(timedelta(hours=9))
    assert ask("from read_syslog('log')") == [
        (datetime(2024, 2, 29, 12, tzinfo=tokyo), "db1", None, None, "-- MARK --"),
        (
            datetime(2025, 12, 31, 23, 59, 59, tzinfo=tokyo),
            "db1",
            "postfix/smtpd",
            42,
            "to: x[1]: y",
        ),
        (datetime(2026, 1, 1, 0, 0, 1, tzinfo=tokyo), "db1", "kernel", None, "[ 1.5] up"),
        (datetime(2025, 12, 31, 23, 0, 2, 500_000, tzinfo=UTC), "db2", "cron", 7, ""),
    ]


def test_logfmt(ask):
    content = (
        'msg="say \\"ms=1\\"\\n" ms=2.5 retry\npanic: no pairs\nxms=9 ms=3 http.url=/a?b=c msg=\n'
    )
    rows = ask("from read_logfmt('log')", {"log": content}, skip_bad=True)
    assert ask.last.columns == ["msg", "ms", "retry", "xms", "http.url"]
    assert rows == [('say "ms=1"\n', 2.5, True, None, None), (None, 3.0, None, 9, "/a?b=c")]


def test_lines_are_exact(ask):
    lines = [
        "",
        " ",
        '"',
        "\ufeff",
        "a\tb,c\\n",
        "\x01\x02a\x02",
        "x\ry",
        "z\0",
        "#",
        "y" * (3 << 20),
    ]
    rows = ask("from read_lines('log')", {"log": "\n".join(lines).encode() + b"\n\xff"}, cuts=2)
    assert [line for (line,) in rows] == [*lines, "\\xff"]


def test_records_of_several_lines_and_named_groups(ask):
    files = {"log": "12 (a) boom\n\tat C:\\new\n13 (b) fine\n"}
    start = r"record_start := '^\d'"
    assert ask(f"from read_lines('log', {start})", files)[0] == ("12 (a) boom\n\tat C:\\new",)
    pattern = r"^(?P<n>\d+) [(](\w)\) (?:(?<ok>fine)|(?P<trace>(?s:.*)))"
    rows = ask(f"from read_regex('log', '{pattern}', {start})")
    assert rows == [(12, None, "boom\n\tat C:\\new"), (13, "fine", None)]
