"""The prompt of `sshmr sql`: editing, history and completion."""

import signal
import sys
from collections.abc import Callable, Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory

from sshmr.cli.terminal import say
from sshmr.errors import SshmrError
from sshmr.query.definitions import statements
from sshmr.query.tables.references import FUNCTIONS
from sshmr.store.record import jobs_folder

_EXITS = ("exit", "quit", ".exit", ".quit", r"\q")
_KEYWORDS = """SELECT FROM WHERE GROUP ORDER HAVING LIMIT JOIN DESCRIBE CREATE VIEW MACRO
    message_pattern log_format _host _file"""
_WORDS = {*_KEYWORDS.split(), *FUNCTIONS}


@Condition
def _is_unfinished() -> bool:
    text = get_app().current_buffer.text
    return bool(statements(text)[1]) and text.strip() not in _EXITS


def prompt(answer: Callable[[str], object], names: Callable[[], Iterable[str]]) -> None:
    """Answers what is typed, until Ctrl-D. An error or Ctrl-C ends only one query."""
    history = jobs_folder().parent / "sql-history"
    history.parent.mkdir(0o700, parents=True, exist_ok=True)
    history.touch(0o600)
    session: PromptSession[str] = PromptSession(
        "sql> ",
        history=FileHistory(history),
        multiline=_is_unfinished,
        completer=WordCompleter(lambda: sorted({*names(), *_WORDS}), ignore_case=True),
        complete_while_typing=False,
    )
    for number in (signal.SIGTERM, signal.SIGHUP):  # unlike Ctrl-C, these end the prompt
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    say("A semicolon ends a statement, Tab completes, and Ctrl-D leaves.")
    while True:
        try:
            text = session.prompt()
            if text.strip(" ;") in _EXITS:
                return
            if statements(text)[0]:
                answer(text)
        except EOFError:
            return
        except KeyboardInterrupt:
            say("interrupted")
        except SshmrError as error:
            say(f"error: {error}")
