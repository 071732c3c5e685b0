"""The prompt of `sshmr sql`."""

import signal
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory

from sshmr.cli.terminal import say
from sshmr.errors import SshmrError
from sshmr.query.definitions import Definitions, statements
from sshmr.query.tables.references import FUNCTIONS
from sshmr.store.record import jobs_folder

_EXITS = ("exit", "quit", ".exit", ".quit", r"\q")
_WORDS = """SELECT FROM WHERE GROUP ORDER HAVING LIMIT JOIN DESCRIBE CREATE VIEW MACRO
    message_pattern log_format _host _file"""


def converse(answer: Callable[[str], object], columns: set[str], definitions: Definitions) -> None:
    """Passes what is typed to `answer`, until Ctrl-D. An error or Ctrl-C ends only one query."""

    @Condition
    def is_unfinished() -> bool:
        text = get_app().current_buffer.text
        return bool(statements(text)[1]) and text.strip() not in _EXITS

    def known_words() -> list[str]:
        return sorted({*columns, *(name for _, name in definitions), *FUNCTIONS, *_WORDS.split()})

    history = jobs_folder().parent / "sql-history"
    history.parent.mkdir(0o700, parents=True, exist_ok=True)
    history.touch(0o600)
    session: PromptSession[str] = PromptSession(
        "sql> ",
        history=FileHistory(history),
        multiline=is_unfinished,
        completer=WordCompleter(known_words, ignore_case=True),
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
