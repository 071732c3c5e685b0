"""Views, macros, several statements, and the prompt on a real terminal."""

import os
import pty
import select

import duckdb
import pytest

import sshmr
from sshmr.errors import UsageError
from tests.sql.test_jobs import job_folders

DEFINITIONS = """
    create view t(n, word) as from 't.csv'; -- a comment; with a semicolon
    create macro mean(x) as sum(x) / count(x);
    create macro above(x, low := 1) as x > low and ';' = ';';
    create or replace temp macro upto(most) as table from t where n <= most;
    create view u as select n * 2 as n from t;
"""


def test_definitions_mean_what_they_do_in_duckdb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("a,b\n1,x\n2,y\n3,x\n")
    (reference := duckdb.connect()).execute(DEFINITIONS)
    with sshmr.connect() as client:
        client.sql(DEFINITIONS)
        for query in [
            "select word, mean(n), mean(n + 1) * 2 from t group by all order by all",
            "select t.n from t where above(n) and not above(n, low := 2)",
            "select count(*) from upto(2) a join upto(1 + 2) b using (word)",
            "with t as (select 7 as n) select sum(u.n + t.n) from u, t",
            "with t as (from t where n = 1) select n from t",
            "describe u",
        ]:
            result, expected = client.sql(query), reference.sql(query)
            assert (result.columns, result.rows) == (expected.columns, expected.fetchall())
            assert result.manifest["query"] == query
        for text, why in {
            "create view t as select 1": "exists",
            "select above()": "is called as",
            "create view w as from w; from w": "uses itself",
            "create view v as selec 1": "is wrong",
            "drop view u; from u": "no table u",
        }.items():
            with pytest.raises(UsageError, match=why):
                client.sql(text)


def test_messages_of_one_kind_are_equal():
    kinds = [
        ["took 5ms for 10.0.0.1:80", "took 1,200.5ms for 2001:db8::1", "took -3ms for ::1"],
        ["job deadbeef at 2026-01-02T10:00:00Z", "job 12345678 at Jan  2 9:00:01"],
        ["mail a.b@c.org Foo::add", "mail x@y.co.uk Foo::add"],
        ["mail x@y.org Foo::bad"],
    ]
    query = f"select count(*) from unnest({sum(kinds, [])}) t(m) group by message_pattern(m)"  # noqa: RUF017
    assert sorted(sshmr.sql(query).rows) == sorted((len(kind),) for kind in kinds)


def test_statements_on_stdin_and_markdown(local):
    script = b"create macro f(x) as x || '|<b>'; select f('a') as a_b;\nselect 2 as n"
    outcome = local.sshmr("sql", "--output-format", "markdown", stdin=script)
    assert outcome.lines == ["| a_b |", "| --- |", r"| a\|\<b\> |", "| n |", "| --- |", "| 2 |"]


def test_the_prompt(make_site):
    site = make_site(1)
    site.put(0, "t.csv", "severity\n1\n")
    site.env |= {"TERM": "xterm", "COLUMNS": "80", "PROMPT_TOOLKIT_NO_CPR": "1"}
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = site.spawn("sql", "-c", site.inventory, **streams)

    def expect(*texts):
        shown = b""
        for text in texts:
            while text not in shown:
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 1 << 16)
            shown = shown.partition(text)[2]

    def ask(typed, *texts):
        os.write(ours, typed)
        expect(*texts, b"sql>")

    expect(b"sql>")
    ask(b"create view t as\rfrom 'in/t.csv'; describe t;\r", b"BIGINT")
    site.put(0, "t.csv", "severity\n1\n41\n")
    os.write(ours, b"select sum(sev\t")
    expect(b"erity")
    ask(b") from t;\r", b"42")
    ask(b"select nothing from t;\r", b"error")
    ask(b"select repeat('x', 70) as a, repeat('y', 70) as b;\r", b"b  yyy")
    os.write(ours, b"from read_lines(source('touch begun; sleep 600'));\r")
    while not (site.data_dir(0) / "begun").exists():
        if select.select([ours], [], [], 0.05)[0]:
            os.read(ours, 1 << 16)
    process.send_signal(2)
    ask(b"", b"interrupted")
    ask(b"select 6 * 9;\r", b"54")
    os.write(ours, b"\x04")
    assert process.wait(60) == 0
    assert site.cluster.servers[0].logged("Accepted publickey") == 1 and job_folders(site) == []
    assert "sum(severity)" in (site.root / "state/sshmr/sql-history").read_text()
