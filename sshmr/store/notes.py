"""What planning noticed, kept for the summary. No answer depends on it."""

from msgspec import Struct


class Notes(Struct):
    source_logs: list[tuple[str, str]] = []  # hosts, with the stderr of a --source command
    worth_splitting: str | None = None  # a file that is kept whole while cores are idle
