"""Key files and passwords, shared by all hosts so that each is loaded or asked for once."""

import atexit
import getpass
import re
import termios
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from sshmr.transport.settings import run_tool

if TYPE_CHECKING:
    from paramiko import PKey

PASSPHRASE_TRIES = 3


@dataclass
class KeyFile:
    fingerprint: str | None
    key: "PKey | None" = None
    encrypted: bool = False
    asked: bool = False


class Credentials:
    def __init__(self) -> None:
        self._loading = threading.Lock()
        self._prompting = threading.Lock()
        self._files: dict[str, KeyFile] = {}
        self._passwords: dict[str, str | None] = {}

    def key_file(self, path: str) -> KeyFile:
        """Loads a file once. A public key, a certificate or a FIDO key gives only a fingerprint."""
        with self._loading:
            if path not in self._files:
                listed = re.search(r"SHA256:\S+", run_tool(["ssh-keygen", "-l", "-f", path]).stdout)
                file = self._files[path] = KeyFile(listed[0] if listed else None)
                try:
                    file.key = _load(path, None)
                except TypeError:  # how cryptography says that a passphrase is needed
                    file.encrypted = True
            return self._files[path]

    def unlock(self, path: str) -> "PKey | None":
        file = self.key_file(path)
        with self._prompting:
            for _ in range(0 if file.asked else PASSPHRASE_TRIES):
                if passphrase := _ask_secret(f"Passphrase for {path}: "):
                    file.key = _load(path, passphrase.encode())
                if file.key or not passphrase:
                    break
            file.asked = True
        return file.key

    def password(self, user: str, host_name: str) -> str | None:
        with self._prompting:
            if user not in self._passwords:
                prompt = f"Password for {user} on {host_name} (and other hosts that ask): "
                self._passwords[user] = _ask_secret(prompt)
            return self._passwords[user]


def _load(path: str, passphrase: bytes | None) -> "PKey | None":
    from cryptography.exceptions import UnsupportedAlgorithm
    from paramiko import PKey, SSHException
    from paramiko.pkey import UnknownKeyType

    try:
        key = PKey.from_path(path, passphrase)  # type: ignore[arg-type]
    except (OSError, ValueError, SSHException, UnknownKeyType, UnsupportedAlgorithm):
        return None
    key.public_blob = None  # certificates are offered apart, so an expired one hides no key
    return key


def has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty", "rb"):
        return True
    return False


def _ask_secret(prompt: str) -> str | None:
    """Asks on the terminal, if there is one, and never on stdin, which may be the job's input."""
    with suppress(OSError, EOFError, termios.error), open("/dev/tty", "rb", 0) as terminal:
        modes = termios.tcgetattr(terminal)
        # Ctrl-C interrupts the main thread, and would leave this one's echo switched off.
        restore_echo = atexit.register(partial(termios.tcsetattr, terminal, termios.TCSANOW, modes))
        try:
            return getpass.getpass(prompt) or None
        finally:
            atexit.unregister(restore_echo)
    return None
