import pytest

import sshmr
from sshmr.coordinator.shuffle import transfer
from sshmr.coordinator.shuffle.transfer import Compression
from sshmr.store.record import JobRecord

MB = 10**6


def test_a_fast_link_or_a_small_bundle_starts_nothing():
    link = Compression()
    link.note(10 * MB, 10 * MB, packing=0, sending=1, sharing=4)
    link.note(1000, 1000, packing=0, sending=1, sharing=1)
    link.note(3 * MB, 3 * MB, packing=0, sending=0.3, sharing=1)
    assert not link.wanted


@pytest.mark.parametrize(
    ("sent", "packing", "wanted"), [(2 * MB, 0.2, True), (9 * MB, 0.2, False), (2 * MB, 3, False)]
)
def test_a_slow_link_compresses_while_that_pays(sent, packing, wanted):
    link = Compression()
    link.note(10 * MB, 10 * MB, packing=0, sending=1, sharing=1)
    assert link.wanted
    link.note(10 * MB, sent, packing, sending=1, sharing=1)
    link.note(10 * MB, 10 * MB, packing=0, sending=1, sharing=1)
    assert link.wanted == wanted


@pytest.mark.parametrize("shuffle", ["direct", "relay"])
def test_compressed_bundles_arrive_whole(make_site, monkeypatch, shuffle):
    def always():
        link = Compression()
        link.wanted, link.note = True, lambda *figures: None
        return link

    monkeypatch.setattr(transfer, "Compression", always)
    monkeypatch.setattr(transfer, "SMALL_BYTES", 0)
    site = make_site(2, {"shuffle": shuffle})
    lines = [f"{n:040}" for n in range(60_000)]
    for host in (0, 1):
        site.put(host, "a", "\n".join(lines[host::2]))
    result = sshmr.run(input="in", aggregate="count", cluster=site.inventory)
    assert sorted(result.pairs) == [(line, 1) for line in lines]
    history = JobRecord.find(result.job_id).history()
    assert any(getattr(event, "compressed", False) for event in history)
