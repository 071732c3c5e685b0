"""Figures, as they are written for people."""

from sshmr.wording import size


def test_a_size_keeps_its_value_in_every_unit():
    figures = (0, 1023, 1024, 1.5 * 2**20, 2**40, 2**50, 2**60)
    written = ["0 B", "1023 B", "1.0 KiB", "1.5 MiB", "1.0 TiB", "1.0 PiB", "1024.0 PiB"]
    assert list(map(size, figures)) == written
