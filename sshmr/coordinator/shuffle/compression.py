"""Whether a host should compress its bundles: only while that saves more time than it takes."""

MEASURABLE_BYTES = 2 << 20
MEASURABLE_SECONDS = 1.0  # a quicker copy is mostly the starting of scp
SLOW_LINK_BYTES_PER_SECOND = 16 << 20  # well under what zlib's fastest level does on one core


class Compression:
    def __init__(self) -> None:
        self.wanted = False
        self._rate: float | None = None  # of the link, once it has been seen to be slow

    def note(self, plain: int, sent: int, packing: float, sending: float, sharing: int) -> None:
        """Takes a bundle's sizes and seconds, and how many copies shared the link."""
        if plain < MEASURABLE_BYTES:
            return
        if self._rate is None:
            rate = sent * sharing / sending
            if sending >= MEASURABLE_SECONDS and rate < SLOW_LINK_BYTES_PER_SECOND:
                self._rate, self.wanted = rate, True
        elif self.wanted and sent != plain:
            # A host that is short of CPU looks like a slow link, until it tries this.
            self.wanted = (plain - sent) * sharing / self._rate > packing
