"""The errors that sshmr raises. The type says who is at fault."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sshmr.store.manifest import Manifest
from sshmr.worker.errors import Failure
from sshmr.worker.errors import os_errors_as as os_errors_as

NEEDS_UNIX = "sshmr does not run on Windows itself: install it and run it inside WSL"


def labelled(heading: str, rows: list[tuple[str, str]]) -> str:
    width = max([6, *(len(label) for label, _ in rows)]) + 4
    lines = [
        f"  {label}".ljust(width) + textwrap.indent(text, " " * width).lstrip(" ")
        for label, text in rows
    ]
    return "\n".join([heading, *lines])


class SshmrError(Exception):
    """Says what went wrong, then labelled details, of which `next` is what to do about it."""

    exit_status = 1

    def __init__(self, message: str, **details: str) -> None:
        super().__init__(message)
        self.message = message
        self.details = {label: text for label, text in details.items() if text}

    def advise(self, *lines: str) -> None:
        """Adds to `next`, which stays the last detail."""
        if advice := "\n".join(filter(None, [self.details.pop("next", ""), *lines])):
            self.details["next"] = advice

    def __str__(self) -> str:
        return labelled(self.message, list(self.details.items()))


class UsageError(SshmrError):
    """The options, the inventory or the job's code are wrong."""

    exit_status = 2


class BadInputPath(UsageError):
    """A pattern matches nothing, or names what cannot be input."""


class OutputExists(UsageError):
    """The output folder is there already."""


class HostError(SshmrError):
    """A host cannot be used. The message leaves the host's name out, so that equal ones fold."""


class HostUnreachable(HostError):
    """The connection failed before any login was tried, so another try is harmless."""


class LoginCutShort(HostError):
    """The connection ended or hung before the worker started: a refusal, or a passing fault."""


class JobFailed(SshmrError):
    """The job could not give its exact answer.

    Whoever raises it says what to fix. The commands that continue or inspect the job are added
    where the job ends, since only there is it known what was kept.
    """

    task: str | None = None  # the one that failed, where that was the cause
    resume_when = ""  # what a resume has to wait for, as in "once it is back"


class ItemFailed(JobFailed):
    """One item of `sshmr.map` has no result."""

    item: Any = None
    position: int = 0  # among the items
    host: str = ""

    @property
    def traceback(self) -> str:
        """The remote traceback, where the function raised an exception."""
        return self.details.get("traceback", "")


class UnreadableInput(JobFailed):
    """Some input cannot be read. It was found while planning, so no task has run."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the job. `job_id` is set where it can be resumed.

    `manifest` is set where it came too late, and the output was published.
    """

    def __init__(self, job_id: str | None = None, manifest: Manifest | None = None) -> None:
        super().__init__()
        self.job_id = job_id
        self.manifest = manifest


@contextmanager
def failures_as(kind: type[SshmrError]) -> Iterator[None]:
    """For the worker's code, where it runs in this process."""
    try:
        yield
    except Failure as failure:
        raise kind(failure.message, **failure.details) from None
