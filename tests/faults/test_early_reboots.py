"""A host that reboots before the first task is waited for, as at any other time."""

import shutil

import pytest

import sshmr
from sshmr.query import downloads
from sshmr.transport.session import Session
from tests.support.wheels import build_wheel, only_from


@pytest.fixture
def reboot_before(make_site, monkeypatch):
    """reboot_before(operation) gives a site whose second host reboots as it is asked for that."""
    site, run = make_site(2), Session.run
    victim = site.cluster.servers[1]
    for host in range(2):
        site.put(host, "t.csv", f"n\n{host + 1}\n")

    def arrange(operation, returns=True):
        async def run_or_reboot(session, request, **options):
            is_due = session.name == victim.name and request.operation.__name__ == operation
            if is_due and not site.rebooted:
                site.rebooted = True
                victim.stop()
                for folder in victim.work_dir.iterdir():
                    shutil.rmtree(folder, ignore_errors=True)
                if returns:
                    victim.start()
            return await run(session, request, **options)

        site.rebooted = False
        monkeypatch.setattr(Session, "run", run_or_reboot)
        return site

    return arrange


@pytest.mark.parametrize("operation", ["prepare", "list_input", "write_file", "find_cuts"])
def test_a_job(reboot_before, operation, monkeypatch):
    site = reboot_before(operation)
    build_wheel(site.root / "wheels", "alpha")
    for name, value in only_from(site.root / "wheels", site.root / "cache").items():
        monkeypatch.setenv(name, value)
    mapper = "python3 -c 'import alpha' && cat"
    options = {"packages": ["alpha"], "split_lines": 1, "aggregate": "count"}
    result = sshmr.run(input="in", mapper=mapper, cluster=site.inventory, **options)
    assert site.rebooted
    assert result.pairs == [("1", 1), ("2", 1), ("n", 2)]


@pytest.mark.parametrize(
    ("operation", "engine_bytes"), [("sample_on_host", -1), ("install", -1), ("send_records", 100)]
)
def test_a_query_that_is_being_planned(reboot_before, monkeypatch, operation, engine_bytes):
    monkeypatch.setattr(downloads, "ENGINE_BYTES", engine_bytes)
    site = reboot_before(operation)
    assert sshmr.sql("select sum(n) from 'in/t.csv'", cluster=site.inventory).rows == [(3,)]
    assert site.rebooted


def test_a_host_that_stays_away_is_named(reboot_before):
    site = reboot_before("list_input", returns=False)
    with pytest.raises(sshmr.HostError, match="node2: the connection was lost"):
        sshmr.run(input="in", aggregate="count", cluster=site.inventory, host_timeout=1)


def test_a_host_that_is_lost_before_its_records_are_fetched(reboot_before):
    site = reboot_before("send_records", returns=False)
    options = {"cluster": site.inventory, "host_timeout": 1}
    with pytest.raises(sshmr.SshmrError, match="node2"):
        sshmr.sql("select sum(n) from 'in/t.csv'", **options)
    site.cluster.servers[1].start()
    site.rebooted = False
    table = sshmr.sql("select sum(n) from 'in/t.csv'", **options, allow_partial=True)
    assert table.rows == [(1,)]
    assert [gap["host"] for gap in table.manifest["omitted"]] == ["node2"]
