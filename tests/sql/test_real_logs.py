"""A log's fields are what the real nginx, Apache, rsyslog or BusyBox was given."""

import random
import re
import socket
from base64 import b64encode
from datetime import datetime, timezone

import pytest

from sshmr.worker.errors import BadInput
from tests.support import log_writers

NGINX = '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent '
APACHE = '%h %l %u %t "%r" %>s %b '
FIELDS = {
    log_writers.nginx: {
        "R": "$http_referer", "A": "$http_user_agent", "F": "$http_x_forwarded_for",
        "T": "$request_time",
    },
    log_writers.apache: {
        "R": "%{Referer}i", "A": "%{User-Agent}i", "F": "%{X-Forwarded-For}i", "T": "%D",
    },
}  # fmt: skip
SERVERS = pytest.mark.parametrize("server", FIELDS, ids=["nginx", "apache"])
PIECES = [b" ", b" ", b'"', b"\\", b"-", b"a", b"x22", b"n", b"\t", b'" "', b'" 200 5 "', b"%s"]
PIECES += [b"[01/Jan/2020", b"+0000]", "ü".encode(), "😀".encode(), b"\xff", b"\xc3", b"'", b","]


def serve(server, folder, tails, requests):
    """In the `tails`, a letter stands for the referrer, agent, forwarded address or time."""
    head, fields = NGINX if server is log_writers.nginx else APACHE, FIELDS[server]
    formats = [head + re.sub("[RAFT]", lambda letter: fields[letter[0]], tail) for tail in tails]
    server(folder, {f"log{n}": text for n, text in enumerate(formats)}, requests)


def request(line=b"GET /a HTTP/1.1", user=None, referrer=None, agent=None, forwarded=None):
    headers = {
        b"Host": b"test",
        b"Connection": b"close",
        b"Authorization": None if user is None else b"Basic " + b64encode(user + b":word"),
        b"Referer": referrer,
        b"User-Agent": agent,
        b"X-Forwarded-For": forwarded,
    }
    return b"\r\n".join([line, *(b"%s: %s" % h for h in headers.items() if h[1]), b"", b""])


def as_text(sent):
    return None if sent in (None, b"", b"-") else sent.decode(errors="backslashreplace")


@SERVERS
def test_whatever_a_client_sends(ask, tmp_path, server):
    draw = random.Random(1)

    def anything(*more):
        return b"".join(draw.choices([*PIECES, *more], k=draw.randint(1, 6)))

    users = [b"-a b", b" john smith", b"- -", b" ", b"", b'""', b"a b c d"]
    users += [anything(b"\n", b"\r", b"\x1b", b"\b", b"\v") for _ in range(60)]
    sent = [
        (b"/" + re.sub(rb"[\s%]", b"", anything()), user, anything().strip(), anything().strip())
        for user in users
    ]
    requests = [request(b"GET %s HTTP/1.1" % url, *rest, anything()) for url, *rest in sent]
    tails = ['"R" "A"', '"R" "A" "F" T', 'T "R" "A"', 'F t="T" "R" "A"', '"R" F "A"']
    serve(server, tmp_path, tails, requests)
    expected = [tuple(map(as_text, fields)) for fields in sent]
    rows = ask("select url, user, referrer, agent from read_access_log('log?')")
    assert rows == expected * len(tails)


@SERVERS
def test_odd_request_lines(ask, tmp_path, server):
    lines = {
        b"GET  /a  HTTP/1.1 ": ("GET", "/a", "HTTP/1.1"),
        b"get /a HTTP/1.1": ("get", "/a", "HTTP/1.1"),
        b"M-SEARCH * HTTP/1.1": ("M-SEARCH", "*", "HTTP/1.1"),
        b"GET /a": ("GET", "/a", None),
        b"\x16\x03\x01 \x02": (None, None, None),
        b"t3 12.1.2": (None, None, None),
    }
    serve(server, tmp_path, ['"R" "A"'], list(map(request, lines)))
    assert ask("select method, url, protocol from read_access_log('log0')") == [*lines.values()]


@SERVERS
def test_a_quoted_field_before_the_referrer_is_refused(ask, tmp_path, server):
    requests = [
        request(agent=b"curl/8.5.0"),
        request(referrer=b"https://example.com/", agent=b"Mozilla/5.0 (X11)", forwarded=b"::1"),
        request(agent=b"probe", forwarded=b"10.0.0.1, 10.0.0.2"),
        request(),
    ]
    wrong = ['"F" "R" "A"', '"T" "R" "A"', '"R" "F" "A"', '"A" "R"', '"F"']
    serve(server, tmp_path, [*wrong, '"R" "A" "F"'], requests)
    for number in range(len(wrong)):
        with pytest.raises(BadInput, match="not the referrer and the agent"):
            ask(f"select agent from read_access_log('log{number}')")
    assert ask("select count(url) from read_access_log('log?')") == [(24,)]
    assert ask("select agent, rest from read_access_log('log5')")[2] == (
        "probe",
        '"10.0.0.1, 10.0.0.2"',
    )


def test_rsyslog_and_busybox(ask, tmp_path, set_zone):
    sent = {
        b"<38>sshd[42]: to: x[1]: y": ("sshd", 42, "to: x[1]: y"),
        b"<191>postfix/smtpd:  \xc3\xbc \\n": ("postfix/smtpd", None, " ü \\n"),
        b"<100>(systemd)[4]: auth.info a: b": ("(systemd)", 4, "auth.info a: b"),
        b"<14>dockerd[7] started": ("dockerd", 7, "started"),
        b"<14>web[3f2a]: up": ("web", None, "up"),
        b"<14>cron:": ("cron", None, ""),
    }
    set_zone("JST-9")
    start = datetime.now(timezone.utc).replace(microsecond=0)
    templates = {"log1": "RSYSLOG_FileFormat", "log2": "RSYSLOG_TraditionalFileFormat"}
    log_writers.rsyslog(tmp_path, templates, sent, "JST-9")
    log_writers.busybox_syslogd(tmp_path, "log3", sent, "JST-9")
    log_writers.busybox_syslogd(tmp_path, "log4", sent, "JST-9", "-S")
    rows = ask("from read_syslog('log?')")
    assert all(start.timestamp() - 1 <= row[0].timestamp() for row in rows)
    assert max(row[0] for row in rows) <= datetime.now(timezone.utc)
    host = socket.gethostname().split(".")[0]
    rows = [row[1:] for row in rows if not re.search("BusyBox v|exiting", row[4])]
    assert rows == [(name, *row) for name in (host, host, host, None) for row in sent.values()]


@SERVERS
def test_the_servers_own_format(ask, tmp_path, server):
    written = {
        log_writers.nginx: "$host $remote_addr [$time_iso8601] $request_time "
        '$upstream_response_time "$request" $status $http_x_forwarded_for '
        '"$http_user_agent" $body_bytes_sent',
        log_writers.apache: '%V %h %t %D "%r" %>s %{X-Forwarded-For}i "%{User-Agent}i" %b 100%%',
    }[server]
    sent = request(b"GET /a?b=1 HTTP/1.1", agent=b'x" 9 \xc3\xbc', forwarded=b"::1, 10.0.0.2")
    vhost = ("$host:80 " + NGINX) if server is log_writers.nginx else ("%V:%p " + APACHE)
    server(tmp_path, {"own": written, "vhost": vhost + '"-" "-"'}, [sent, request()])
    columns = "host, client, url, agent, http_x_forwarded_for, request_time < 9, time <= now()"
    assert ask(f"select {columns} from read_access_log('own', log_format := '{written}')") == [
        ("test", "127.0.0.1", "/a?b=1", 'x" 9 ü', "::1, 10.0.0.2", True, True),
        ("test", "127.0.0.1", "/a", None, None, True, True),
    ]
    assert ask("select distinct client, user from read_access_log('vhost')") == [
        ("127.0.0.1", None)
    ]
    with pytest.raises(BadInput) as refusal:
        ask("select count(*) from read_access_log('own')")
    assert "log_format" in str(refusal.value.details)


def test_lists_of_upstreams(ask):
    directive = """log_format up '$upstream_addr $upstream_status '
        '$upstream_response_time $msec';"""
    log = "a:1, b:2 : c:3 502, - : 200 0.100, - : 0.200 1.500\n- - - 2.000\n"
    query = f"select * replace (epoch(time) as time) from read_access_log('l', log_format := $${directive}$$)"  # noqa: E501
    assert ask(query, {"l": log}) == [("a:1, b:2 : c:3", 200, 0.3, 1.5), (None, None, None, 2)]


def test_rfc_5424(ask, tmp_path):
    sent = [b"<38>sshd[42]: to: [x] y", b"<14>cron: up"]
    log_writers.rsyslog(tmp_path, {"log": "RSYSLOG_SyslogProtocol23Format"}, sent, "JST-9")
    query = (
        "select program, pid, message, age(now(), time) < interval 1 hour from read_syslog('log')"
    )
    assert ask(query) == [("sshd", 42, "to: [x] y", True), ("cron", None, "up", True)]
    own = '<13>1 2026-01-02T10:00:00.5Z - - - ID [a b="\\]"][c] \ufeffhello\n'
    assert ask("select hostname, message from read_syslog('log')", {"log": own}) == [
        (None, "hello")
    ]


def test_the_cris_split_lines(ask):
    parts = ["stdout P a\\", "stderr F e", "stdout F nb", "stdout F "]
    log = "".join(f"2026-01-02T10:00:0{n}.123456789Z {part}\n" for n, part in enumerate(parts))
    query = "select second(time), stream, message from read_container_log('log') order by 1"
    assert ask(query, {"log": log}) == [
        (0, "stdout", "a\\nb"),
        (1, "stderr", "e"),
        (3, "stdout", ""),
    ]


def test_a_format_with_two_durations_or_bare_texts(ask):
    query = "from read_access_log('log', log_format := '{}')".format
    assert ask(query("%T/%D"), {"log": "0/258000\n"}) == [(0.258,)]
    assert ask(query("$uri $args $status"), {"log": "/a b q=1 404\n"}) == [("/a b", "q=1", 404)]
    with pytest.raises(BadInput, match="holds the separator"):
        ask(query("$request_uri|$http_user_agent|$status"), {"log": "/n?a|b|curl|200\n"})
