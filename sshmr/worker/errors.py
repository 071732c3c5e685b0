"""Failures that a worker can explain. They reach the coordinator as text, under their `kind`."""

from contextlib import contextmanager
from typing import Callable, Iterator


class Failure(Exception):
    """Another attempt may succeed."""

    kind = "error"

    def __init__(self, message: str, **details: str) -> None:
        super().__init__(message)
        self.message = message
        self.details = details
        self.culprit: dict[str, int | str] = {}  # the input "file" or stored "attempt" at fault


class Refusal(Failure):
    """The job asks for something that cannot work, so no attempt will succeed."""

    kind = "refused"


class BadInput(Failure):
    """An input file is unreadable, damaged, malformed, past a limit, or not the one planned."""

    kind = "bad-input"


class Damaged(Failure):
    """Data that sshmr wrote is missing or fails its checksum."""

    kind = "damaged"


@contextmanager
def os_errors_as(kind: Callable[..., Exception], message: str, **details: str) -> Iterator[None]:
    """Raises `kind` in place of an OSError, with the system's reason after the message."""
    try:
        yield
    except OSError as error:
        raise kind(f"{message}: {error.strerror or error}", **details) from None
