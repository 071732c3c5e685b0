"""Asks for secrets on the terminal."""

from __future__ import annotations

import atexit
import getpass
import termios


def has_terminal() -> bool:
    try:
        with open("/dev/tty", "rb"):
            return True
    except OSError:
        return False


def ask_secret(prompt: str) -> str | None:
    """None without a terminal. It never reads stdin, which may be the job's input."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            modes = termios.tcgetattr(terminal)

            def restore_echo() -> None:
                termios.tcsetattr(terminal, termios.TCSANOW, modes)

            # Ctrl-C interrupts the main thread, and would leave this one's echo switched off.
            atexit.register(restore_echo)
            try:
                return getpass.getpass(prompt) or None
            finally:
                atexit.unregister(restore_echo)
    except (OSError, EOFError, termios.error):
        return None
