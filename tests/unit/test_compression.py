import pytest

from sshmr.coordinator.shuffle.transfer import Compression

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
