"""The years that traditional stamps lack."""

import gzip
import os
from datetime import datetime, timedelta, timezone

import pytest

import sshmr
from sshmr.query import planning
from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import limits

UTC = timezone.utc
TIMES = "select make_timestamp(epoch_us(time)) from read_syslog('log')"


@pytest.fixture(autouse=True)
def in_utc(set_zone):
    set_zone("UTC0")


def write_log(path, times, modified=None, pack=bytes):
    path.write_bytes(pack("".join(f"{t:%b %e %T} db1 cron[7]: tick\n" for t in times).encode()))
    os.utime(path, (0, (modified or max(times)).replace(tzinfo=UTC).timestamp()))


def every(start, count, **step):
    return [datetime.fromisoformat(start) + n * timedelta(**step) for n in range(count)]


def test_syslog_across_new_year_in_the_hosts_own_zone(ask, tmp_path, set_zone):
    set_zone("Asia/Tokyo")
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


@pytest.mark.parametrize(("cuts", "pack"), [(1, bytes), (7, bytes), (1, gzip.compress)])
def test_three_years(ask, tmp_path, monkeypatch, cuts, pack):
    """With a flood at the end, which the earlier ranges only probe."""
    monkeypatch.setattr(limits, "MIB", 1 << 13)
    times = every("2023-02-01", 9000, hours=3) + every("2026-03-02", 9000, seconds=1)
    write_log(tmp_path / "log", times, pack=pack)
    assert ask(TIMES, cuts=cuts, tasks=3) == [(time,) for time in times]


DAYS = {
    "sparse": "2025-03-01 2025-11-05 2026-01-02 2026-07-01",
    "one day in two years": "2025-06-15 2025-12-31 2026-01-01 2026-06-15 2026-10-01",
    "late lines": "2025-11-30 2025-12-01 2025-11-30 2026-01-01 2025-12-31 2026-01-01 2026-02-01",
    "newest file first": "2026-01-20 2026-02-01 2025-12-10 2026-01-19 2025-11-01 2025-12-09",
    "boots without a clock": "2026-09-30 2026-01-01 2026-01-02 2026-10-01 2026-01-01 2026-10-01",
    "a wrong clock at the end": "2026-10-04 2026-10-05 2026-01-01",
    "leap day": "2024-02-28 2024-02-29 2024-09-01 2025-03-01",
}


@pytest.mark.parametrize("days", DAYS.values(), ids=DAYS)
def test_lines_that_are_far_apart_or_out_of_order(ask, tmp_path, days):
    times = list(map(datetime.fromisoformat, days.split()))
    write_log(tmp_path / "log", times)
    assert ask(TIMES, cuts=3) == [(time,) for time in times]


def test_a_stamp_days_after_the_last_change_is_of_the_year_before(ask, tmp_path):
    times = [datetime(2026, 10, 4), datetime(2025, 10, 8), datetime(2026, 10, 6)]
    write_log(tmp_path / "log", times, modified=datetime(2026, 10, 5))
    assert ask(TIMES) == [(time,) for time in times]


def test_a_stamp_with_a_year_dates_the_lines_before_it(ask):
    log = "<13>Dec 30 01:00:00 a b: c\n\n2021-01-02T01:00:00Z a b: c\n"
    assert ask(TIMES, {"log": log}) == [(datetime(2020, 12, 30, 1),), (datetime(2021, 1, 2, 1),)]


@pytest.mark.parametrize("year", ["0001", "9999"])
def test_an_absurd_year_leaves_the_lines_around_it_alone(ask, tmp_path, year):
    line = "Oct  5 01:00:00 a b: c\n"
    (tmp_path / "log").write_text(f"{line}{year}-12-31T01:00:00Z a b: c\n{line}")
    os.utime(tmp_path / "log", (0, datetime(2026, 10, 6, tzinfo=UTC).timestamp()))
    assert ask(TIMES)[::2] == [(datetime(2026, 10, 5, 1),)] * 2


def test_a_day_that_does_not_exist(ask):
    with pytest.raises(BadInput, match="time does not exist") as caught:
        ask(TIMES, {"log": "Feb 28 01:00:00 a b: c\nFeb 30 01:00:00 a b: c\n"})
    assert caught.value.details["input"].endswith("line 2")


def test_sixteen_months_in_several_tasks_or_uploaded(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "LARGEST_TASK_BYTES", 1 << 16)
    monkeypatch.setattr(planning, "LEAST_TASK_BYTES", 1 << 17)
    times = every("2025-06-01", 16 * 30 * 24, hours=1)
    write_log(path := tmp_path / "log", times)
    with sshmr.connect() as client:
        for source in (f"'{path}'", f"upload('{path}')"):
            rows = client.sql(f"select time from read_syslog({source}) order by 1").rows
            assert rows == [(time.replace(tzinfo=UTC),) for time in times]
