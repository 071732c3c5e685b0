"""A time without a zone is in the zone that its host's C library has."""

import shutil
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

import sshmr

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
