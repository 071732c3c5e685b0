"""What a task says of its work."""

from __future__ import annotations

from typing import TypedDict

from sshmr.worker.inputs.model import ReadNotes


class OutputFile(TypedDict):
    name: str  # relative to SSHMR_OUTPUT_DIR
    bytes: int
    sha256: str


class Figures(TypedDict, total=False):
    """The part of a report that the journal keeps for the manifest."""

    read: list[tuple[int, int, int]]  # each split's file, bytes and records
    read_notes: ReadNotes
    stopped_early: bool  # the result does not depend on what it left unread
    emitted: int  # records before combining
    heavy: dict[str, int]  # estimated records of the commonest keys
    order: str | None  # how parts can be merged: "ranked", "sorted" or not at all
    formulas: int  # cells of a CSV part that stand behind an apostrophe
    counters: dict[str, int]
    files: list[OutputFile]  # from SSHMR_OUTPUT_DIR
    strays: list[str]  # some of the files that it left in its own folder
    cached: bool
    cpu: float
    command_cpu: float
    peak_memory: int


class _Produced(TypedDict):
    produced: tuple[int, int, str]  # records, bytes and digest


class Report(_Produced, Figures, total=False):
    consumed: tuple[int, int, str]
    cache_key: str | None
    content: bytes  # a small output: the part, or a bundle of all the pieces
