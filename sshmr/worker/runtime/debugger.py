"""`breakpoint()` in a rehearsal. A task has no terminal, so the coordinator lends it its own."""

from __future__ import annotations

import io
import os
import sys
import time
from typing import TypedDict

from sshmr.worker.runtime.context import Context

LINE_FILE = "typed"  # in the job's folder
POLL_SECONDS = 0.02


class Prompt(TypedDict):
    """A message from the debugger."""

    text: str
    wants_line: bool


class _Terminal(io.TextIOBase):
    def __init__(self, context: Context) -> None:
        self._context = context

    def write(self, text: str) -> int:
        self._context.send(Prompt(text=text, wants_line=False))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self._context.send(Prompt(text="", wants_line=True))
        while not os.path.exists(path := self._context.workspace.path(LINE_FILE)):
            time.sleep(POLL_SECONDS)
            self._context.steps += 1  # waiting for the user is no stall
        with open(path, errors="replace") as file:
            os.unlink(path)
            return file.read()


def give_line(context: Context, line: bytes) -> None:
    """Answers a prompt. An empty line is the end of the input."""
    with open(draft := context.workspace.path(f"{LINE_FILE}.draft"), "wb") as file:
        file.write(line)
    os.rename(draft, context.workspace.path(LINE_FILE))


_terminals: list[_Terminal] = []


def borrow_terminal(context: Context) -> None:
    """Sends the debugger's prompts to this operation's caller, who must answer them."""
    _terminals[:] = [_Terminal(context)]


def set_trace(*_: object, **__: object) -> None:
    """Starts pdb, as a rehearsal's PYTHONBREAKPOINT, once there is a terminal to borrow."""
    if _terminals:
        import pdb

        terminal = _terminals[0]
        debugger = pdb.Pdb(stdin=terminal, stdout=terminal, nosigint=True)  # type: ignore[arg-type]
        debugger.set_trace(sys._getframe(1))
