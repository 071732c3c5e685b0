"""The tables of lines, on the oddities that real logs have."""

import json
import random
from datetime import datetime, timezone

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
    b'"GET /a HTTP/1.1" 200 5 0.3 "r" "a"': (*GET, 200, 5, "r", "a", "0.3"),
    b'"GET /a HTTP/1.1" 200 5 t="0 1" "r" 7 "a" 8': (*GET, 200, 5, "r", "a", 't="0 1" 7 8'),
    b'"GET /a HTTP/1.1" 200 5 0.3 to="b"': (*GET, 200, 5, None, None, '0.3 to="b"'),
    b'"GET /a HTTP/1.1" 200 5 "r"\t"a"\t"x"': (*GET, 200, 5, "r", "a", '"x"'),
    b'"GET /a HTTP/1.1" 200 5 "r" "a"0.3': (*GET, 200, 5, "r", "a", "0.3"),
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
    files = {"log": good * 5000 + b"www 80 " + good + good * 10 + HEAD + b'"GET /a\n'}
    query = "select count(*) from read_access_log('log') where status = 200"
    with pytest.raises(BadInput, match="not in the common or combined") as caught:
        ask(query, files, cuts=3)
    assert caught.value.details["input"].endswith("log, line 5,001")
    assert ask(query, skip_bad=True, cuts=3) == [(5010,)]
    assert sum(reader.skipped["bad_records"] for reader in ask.last.readers) == 2
    assert sum(reader.records for reader in ask.last.readers) == 5010


def test_logfmt(ask):
    content = (
        'msg="say \\"ms=1\\"\\n" ms=2.5 retry\npanic: no pairs\nxms=9 ms=3 http.url=/a?b=c msg=\n'
    )
    rows = ask("from read_logfmt('log')", {"log": content}, skip_bad=True)
    assert ask.last.columns == ["msg", "ms", "retry", "xms", "http.url"]
    assert rows == [('say "ms=1"\n', 2.5, True, None, None), ("", 3.0, None, 9, "/a?b=c")]


def test_an_access_logs_client_may_be_a_list(ask):
    line = HEAD + b'"GET /a HTTP/1.1" 200 5\n'
    files = {"log": b"::1, 10.0.0.2, " + line + line.replace(b"- -", b"ident bob")}
    rows = ask("select client, user from read_access_log('log')", files)
    assert rows == [("::1, 10.0.0.2, 10.0.0.1", None), ("10.0.0.1", "bob")]


def test_a_change_of_layout_is_refused_but_a_burst_of_odd_headers_is_not(ask):
    usual = HEAD + b'"GET /a HTTP/1.1" 200 5 "-" "curl/8" "-"\n'
    odd = HEAD + b'"GET /a HTTP/1.1" 200 5 "10.0.0.9" "-" "curl/8"\n'
    query = "select count(agent) from read_access_log('log')"
    assert ask(query, {"log": usual * 10_000 + odd * 5000 + usual}) == [(10_001,)]
    with pytest.raises(BadInput, match="not the referrer and the agent"):
        ask(query, {"log": usual * 50_000 + odd * 20_000})


LOGFMT_VALUES = {
    r'"\x1b[31mred\x1b[0m\n"': "\x1b[31mred\x1b[0m\n",
    r'"\a\b\f\r\t\v\x00\x7f \\x41 \\n \"q\""': '\a\b\f\r\t\v\0\x7f \\x41 \\n "q"',
    r'"\u00fc \U0001f600 \xc3\xbc \xff\xc3 \xed\xa0\x80"': "ü 😀 ü \\xff\\xc3 \\xed\\xa0\\x80",
    r'"\ud83d\ude00 \u001b\/"': "😀 \x1b/",
    r'"\ud83d\ude00 \x1b \ud83d"': "😀 \x1b \\ud83d",
    r'"C:\data\new \"q\""': r'C:\data\new "q"',
    r"C:\new": r"C:\new",
    "'set level=debug now'": "set level=debug now",
    "'can't set level=debug'": "can't set level=debug",
    r"""'it\'s "level=debug" \' \n'""": "it's \"level=debug\" ' \n",
    "\"' level=debug '\"": "' level=debug '",
    "'tis": "'tis",
    "'": "'",
    "''": "",
    "ü\u00a0": "ü\u00a0",
    "bad level here": "bad",
}


def test_logfmt_quotes_and_escapes(ask):
    log = "".join(f"m={value} level=info\nlevel=info\tm={value}\n" for value in LOGFMT_VALUES)
    rows = ask("select m, level from read_logfmt('log')", {"log": log})
    assert rows == [(text, "info") for text in LOGFMT_VALUES.values() for _ in range(2)]


def test_logfmt_keys_inside_quotes_are_no_columns(ask):
    assert ask("from read_logfmt('log')", {"log": "m='a b=c d' n=1\n"}) == [("a b=c d", 1)]


def test_logfmt_gives_back_any_text(ask):
    draw = random.Random(1)
    texts = ["".join(draw.choices("\\\\\"' =xun41k\n\x1b\u00fc😀", k=8)) for _ in range(500)]
    log = "".join(f"a={json.dumps(text)} b={text!r} k=1 c={text!a}\n" for text in texts)
    log = log.replace(r"\xfc", r"\u00fc")  # Python alone writes a character so
    rows = ask("select a, b, c, k from read_logfmt('log')", {"log": log})
    assert rows == [(text, text, text, 1) for text in texts]


def test_logfmt_refuses_a_key_with_two_values(ask):
    files = {"log": "id=1 level=info id=1\nid=2 m=set level=debug level=error\n"}
    assert ask("select id from read_logfmt('log')", files) == [(1,), (2,)]
    with pytest.raises(BadInput, match="the key level different values") as caught:
        ask("select level from read_logfmt('log')")
    assert caught.value.details["input"].endswith("line 2")


def test_logfmt_refuses_quotes_that_overlap(ask):
    with pytest.raises(BadInput, match="not made of key=value pairs"):
        ask("from read_logfmt('log')", {"log": "a=1\na='tis b=2 c=\"dogs' toys\"\n"})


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


@pytest.mark.parametrize("who", ["- - - -", "- 10.0.0.1 - bob", "- [::1, ::2] - -", "- bob ::1"])
def test_further_fields_are_not_taken_for_the_user(ask, who):
    usual = HEAD + b'"GET /a HTTP/1.1" 200 5 "-" "curl/8"\n'
    odd = usual.replace(b"- -", who.encode(), 1)
    query = "select count(user) from read_access_log('log')"
    with pytest.raises(BadInput, match="further fields beside the user"):
        ask(query, {"log": odd * 3})
    assert ask("select count(agent) from read_access_log('log')") == [(3,)]
    assert ask(query, {"log": odd + usual * 3}) == [(1,)]  # a client may send such a name


def test_a_letter_in_a_log_is_no_boolean(ask):
    assert ask("from read_logfmt('log')", {"log": "level=F\nlevel=T\n"}) == [("F",), ("T",)]


@pytest.mark.parametrize(
    "table",
    [
        "read_logfmt('log'{})",
        f"""read_regex('log', '{"()" * 9}n=(?P<n>\\d*) o=(?P<o>)(?: e="(?P<e>.*)")?'{{}})""",
    ],
)
def test_an_empty_text_is_not_null(ask, table):
    files = {"log": 'n=1 o= e="boom"\nn= o= e=""\nn=3 o=\n' * 1000}
    query = f"select distinct n, o, e from {table} order by n"
    rows = [(1, "", "boom"), (3, "", None), (None, "", "")]
    assert ask(query.format(""), files, budget=1) == rows
    assert ask(query.format(", nullstr = ''"))[-1] == (None, None, None)
    assert ask(f"select sum(o) from {table.format('')}") == [(None,)]


@pytest.mark.parametrize(
    "line", ["\x1b[36mms\x1b[0m=5", "\x1b[2mms=\x1b[0m5", "ms=\x1b[35m5\x1b[0m"]
)
def test_a_coloured_line_is_a_bad_record(ask, line):
    files = {"log": f'{line}\nms=6 m="\x1b[0m"\n'}
    with pytest.raises(BadInput, match="colour codes"):
        ask("select sum(ms) from read_logfmt('log')", files)
    assert ask("from read_logfmt('log')", skip_bad=True) == [(6, "\x1b[0m")]
