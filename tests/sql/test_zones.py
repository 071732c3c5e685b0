"""A time without a zone is in the zone that its host's C library has."""

import shutil
from datetime import date, datetime, timedelta, timezone
from functools import partial
from zoneinfo import ZoneInfo

import pytest

import sshmr
from sshmr.errors import UsageError
from sshmr.worker.errors import Failure

UTC = timezone.utc


@pytest.mark.parametrize(
    ("setting", "zone"),
    [
        ("JST-9", "Asia/Tokyo"),
        ("CET-1CEST,M3.5.0,M10.5.0/3", "Europe/Berlin"),
        ("copy", "America/St_Johns"),
        ("copy", "Australia/Lord_Howe"),
    ],
)
def test_each_half_hour_of_a_year(ask, tmp_path, set_zone, setting, zone):
    copy = shutil.copy(f"/usr/share/zoneinfo/{zone}", tmp_path / "localtime")
    set_zone(f":{copy}" if setting == "copy" else setting)
    start = datetime(2025, 1, 1, tzinfo=UTC)
    instants = [start + timedelta(minutes=30 * n) for n in range(365 * 48)]
    # Of two instants with one stamp, the later wins.
    stamps = {f"{instant.astimezone(ZoneInfo(zone)):%FT%T}": instant for instant in instants}
    log = "".join(f"{stamp} db1 cron: tick\n" for stamp in stamps)
    rows = ask("select epoch(time) from read_syslog('log')", {"log": log})
    assert rows == [(instant.timestamp(),) for instant in stamps.values()]
    shown = ask("select strftime(time, '%Y-%m-%dT%H:%M:%S') from read_syslog('log')")
    assert shown == [(stamp,) for stamp in stamps]  # so the query is in that zone too


def test_a_zone_that_duckdb_cannot_have_is_refused(ask, set_zone):
    set_zone("ODD-5:17")
    with pytest.raises(UsageError, match="knows no time zone"):
        ask("select now()")


def test_a_frame_has_one_zone_across_a_change_of_the_clocks(set_zone):
    set_zone("America/Los_Angeles")
    times = "['2026-10-30 10:00Z', '2026-11-03 10:00Z', null]::timestamptz[]"
    frame = sshmr.sql(f"select unnest({times}) as t, 'infinity'::timestamptz as never").df()
    assert str(frame.t.dtype) == "datetime64[us, America/Los_Angeles]"
    assert frame.t.dt.hour[:2].tolist() == [3, 2]


@pytest.fixture
def abroad(ask, set_zone):
    """Asks from Berlin about files in Denver."""
    set_zone("Europe/Berlin")
    return partial(ask, host_zone="America/Denver")


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ("read_json('t')", '{{"ts": "{:%Y-%m-%dT%H:%M:%S}"}}'),
        ("(select o.ts from read_json('t'))", '{{"o": {{"ts": "{:%F %T}.123456789"}}}}'),
        ("read_json('t', columns = {ts: 'timestamptz'})", '{{"ts": "{:%F %T}"}}'),
        ("read_logfmt('t')", 'ts="{:%Y/%m/%d %H:%M:%S}"'),
        ("read_regex('t', '(?P<ts>.*) up')", "{:%F %T},123 up"),
        ("read_csv('t', timestampformat = '%H:%M %d.%m.%Y')", "ts,n\n{:%H:%M %d.%m.%Y},1"),
    ],
)
def test_a_time_without_a_zone_is_in_its_hosts_zone(abroad, table, line):
    recent = "ts > now() - interval 15 minute and ts < now() + interval 1 minute"
    files = {"t": line.format(datetime.now(ZoneInfo("America/Denver"))) + "\n"}
    assert abroad(f"select count(*) from {table} where {recent}", files) == [(1,)]


@pytest.mark.parametrize(
    "test",
    [
        "now() - max(ts) < interval 1 hour",
        "max(ts) > localtimestamp - interval 1 hour",
        "max(epoch(now()) - extract(epoch from ts)) between 0 and 3600",
        "max(date_diff('minute', date_trunc('minute', ts), current_timestamp)) between 0 and 60",
        "max(ts at time zone 'America/Denver') > ago(interval 1 hour) and max(hour(ts)) < 24",
        "max(ts) > now() at time zone 'America/Denver' - interval 1 hour",
    ],
)
def test_other_ways_to_ask_for_recent_times(abroad, test):
    files = {"t.csv": f"n,ts\n1,{datetime.now(ZoneInfo('America/Denver')):%F %T}\n"}
    assert abroad(f"select {test} from 't.csv'", files) == [(True,)]


EVENING = {"t.csv": "ts,z,d,tm\n2026-01-31 22:00:00,2026-02-01 05:00:00Z,2026-01-31,22:00:00\n"}
AS_WRITTEN, INSTANT = datetime(2026, 1, 31, 22), datetime(2026, 2, 1, 5, tzinfo=UTC)


@pytest.mark.parametrize(
    ("query", "value"),
    [
        ("select ts from T where ts = z", INSTANT),
        ("select ts from T where ts > '2026-02-01 04:00:00Z'", INSTANT),
        ("select ts from T where ts in ('2026-02-01T06:00+01:00')", INSTANT),
        ("select ts from T where ts = '2026-01-31 22:00' and z <> now()", AS_WRITTEN),
        ("select ts, lag(ts) over (), count(ts) from T where ts < now() group by ts", INSTANT),
        ("select ts from T where ts between '2026-02-01 04:00Z' and now()", INSTANT),
        ("select ts from T where ts between current_date - 99999 and now()", INSTANT),
        ("select ts from T where ts < case when d is not null then now() end", INSTANT),
        ("select ts::date, current_date from T", date(2026, 1, 31)),
        ("select d + tm from T where d < current_date + interval 999 year", AS_WRITTEN),
        ("select hour(ts) from T where z::timestamp < now() + interval 999 year", 22),
    ],
)
def test_the_hosts_zone_matters_only_where_a_time_meets_an_instant(abroad, query, value):
    query = query.replace(" T", " 't.csv'")
    assert abroad(query, EVENING)[0][0] == value


@pytest.mark.parametrize(
    "query",
    [
        "select ts::date from T where ts < now()",
        "select hour(x) from (select ts as x from T where ts < now())",
        "from T where ts > '2026-01-31 12:00' and ts < now()",
        "from T where ts between '2026-01-31 12:00' and now()",
        "from T where ts not between timestamp '2026-01-31 12:00' - interval 1 hour and now()",
        "from T where ts between d and z",
        "from T where ts in (date '2026-01-31', now())",
        "from T where ts > least(now(), '2026-01-31 12:00')",
        "from T where coalesce(ts, '2026-01-31 12:00', now()) > z",
        "from T where ts > case when d is null then now() else '2026-01-31 12:00' end",
        "select case ts when '2026-01-31 22:00' then 1 when now() then 2 end from T limit 1",
        "from T where ts::date = current_date",
        "from T where ts > timestamp '2026-02-01 04:00:00Z'",
        "select ts at time zone 'UTC' from T where ts < now()",
        "from T where ts > (select now()::timestamp - interval 1 hour)",
        "from T where d + tm < now()",
        "from read_csv('t.csv', all_varchar = true) where ts = now()",
        "select try(line[:19]::timestamptz) from read_lines('t.csv')",
        "from T where strptime(ts, '%Y-%m-%d %H:%M:%S') < now()",
        "from read_csv('t.csv', types = {ts: 'TIMESTAMP'}) where ts < now()",
        "select max(try_cast(line[:19] as timestamp)) < now() from read_lines('t.csv')",
    ],
)
def test_a_time_that_cannot_be_put_in_its_zone_is_refused(abroad, ask, query):
    query = query.replace(" T ", " 't.csv' ")
    with pytest.raises(UsageError, match=r"America/Denver.*Europe/Berlin") as caught:
        abroad(query, EVENING)
    assert "AT TIME ZONE 'America/Denver'" in caught.value.details["next"]
    ask(query)  # in one zone, there is no doubt


@pytest.mark.parametrize(
    ("table", "cast"),
    [
        ("read_json('t')", "(a ->> 'ts')::timestamptz"),
        ("read_json('t')", "(a -> 'ts')::timestamp with time zone"),
        ("read_json('t', columns = {a: 'struct(ts text)'})", "try_cast(a.ts as timestamptz)"),
        ("read_lines('t')", """split_part(line, '"', 6)::timestamptz"""),
    ],
)
def test_text_is_cast_to_an_instant_only_if_it_has_a_zone(abroad, ask, table, cast):
    query, line = f"select {cast} from {table} group by {cast}", '{"a": {"ts": "%s"}}\n'
    assert abroad(query, {"t": line % INSTANT.isoformat()}) == [(INSTANT,)]
    with pytest.raises(Failure, match="is a time without a zone, from America/Denver"):
        abroad(query, {"t": line % AS_WRITTEN})
    zone = UTC if " -> " in cast else None  # DuckDB's cast of JSON knows no other
    assert ask(query) == [(AS_WRITTEN.replace(tzinfo=zone).astimezone(),)]


def test_a_cast_of_text_changes_no_other_column_and_hides_no_doubt(abroad):
    query = "select ts, z::varchar::timestamptz from 't.csv'"
    assert abroad(query, EVENING) == [(AS_WRITTEN, INSTANT)]
    with pytest.raises(UsageError, match="d cannot be taken for a date"):
        abroad("select d::timestamptz from 't.csv'", {"t.csv": "n,d\n1,13/01/26\n"})


@pytest.mark.parametrize("host_zone", ["America/Denver", "Europe/Berlin"])
@pytest.mark.parametrize("zone", ["Z", " UTC", ".000 GMT", "+00:00"])
def test_a_format_that_spells_out_utc(ask, set_zone, host_zone, zone):
    set_zone("Europe/Berlin")
    table = f"read_json('t', timestampformat = '%d.%m.%Y %H:%M:%S{zone}')"
    files = {"t": f'{{"ts": "01.02.2026 05:00:00{zone}"}}\n'}
    assert ask(f"select ts::timestamptz from {table}", files, host_zone=host_zone) == [(INSTANT,)]
    assert ask(f"select hour(ts) from {table}", host_zone=host_zone) == [(5,)]


@pytest.mark.parametrize("budget", [None, 1])
def test_infinity_is_a_time(abroad, budget):
    rows = ["2026-02-01 00:00:00-05,2026-01-31 22:00:00,31.01.2026 22:00:00 MST,2026-01-31"] * 400
    lines = ["a,b,c,d", ",".join(["-infinity"] * 4), *rows, ",".join(["infinity"] * 4), ""]
    query = """select count(*) filter (a = b and b = c and d = '2026-1-31'),
        count(*) filter (isinf(a) and a = b and b = c and isinf(d))
        from read_csv('t.csv', header = true)"""
    assert abroad(query, {"t.csv": "\n".join(lines)}, budget=budget) == [(400, 2)]


def test_stamps_with_and_without_an_offset_are_instants(abroad):
    files = {"t.csv": "n,a\n1,2026-01-31 22:00:00\n2,2026-02-01 06:00:00+01:00\n"}
    assert abroad("select distinct a from 't.csv'", files) == [(INSTANT,)]


def test_each_host_has_its_own_zone_and_uploads_have_this_machines(make_site, set_zone):
    site, line = make_site(2), "2026-01-01T12:00:00 {} cron: tick\n"
    for number, zone in enumerate(["JST-9", "EST5"]):
        server = site.cluster.servers[number]
        server.login_script = f"export TZ={zone}"
        server.restart()
        site.put(number, "log", line.format(zone))
    set_zone("IST-5:30")
    upload = site.write("log", line.format("here"))
    query = f"select hostname, time from read_syslog(['in/log', upload('{upload}')])"
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    assert dict(sshmr.sql(query, cluster=site.inventory).rows) == {
        "JST-9": noon - timedelta(hours=9),
        "EST5": noon + timedelta(hours=5),
        "here": noon - timedelta(hours=5.5),
    }
    query = "from read_lines('in/log') where line[:19]::timestamp < now()"
    with pytest.raises(UsageError, match="written in EST5 and JST-9"):
        sshmr.sql(query, cluster=site.inventory)
    with pytest.raises(sshmr.JobFailed, match=r"(?s)^2026-01-01T12:00:00 is a time.*AT TIME ZONE"):
        sshmr.sql(query.replace("timestamp", "timestamptz"), cluster=site.inventory)
