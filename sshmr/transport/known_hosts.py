"""Judges host keys as ssh does. paramiko's own reader fails on wildcards and markers."""

import base64
import fcntl
import fnmatch
import hmac
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sshmr.errors import HostError, os_errors_as
from sshmr.transport import failures
from sshmr.transport.settings import Settings


class _Line(NamedTuple):
    marker: str
    key: str
    path: str


class KnownHosts:
    """What is on file for one host. Keys are written "type base64"."""

    def __init__(self, settings: Settings, accept_new: bool) -> None:
        self.settings = settings
        self.accept_new = accept_new
        hostname, alias = settings.hostname, settings.get("hostkeyalias")
        self._name = alias or (hostname if settings.port == 22 else f"[{hostname}]:{settings.port}")
        self._lines = list(self._find(self._name))
        # Like ssh, accept a key filed without the port. It may be another server's, though, so
        # a mismatch there is no changed key.
        has_port = self._name not in (alias, hostname)
        self._portless = list(self._find(hostname)) if has_port and not _keys(self._lines) else []
        lines = self._lines + self._portless
        self._revoked = _keys(lines, "@revoked")
        self.trusted = [key for key in _keys(lines) if key not in self._revoked]
        self.has_authority = bool(_keys(lines, "@cert-authority"))

    def verify(self, kind: str, blob: str, digest: str) -> list[str]:
        """Returns the host's trusted keys if this is one, or has become one."""
        key, fingerprint = f"{kind} {blob}", f"{kind} {digest}"
        if key in self._revoked:
            raise failures.revoked_key(fingerprint)
        if key in self.trusted:
            return [key] if self._portless else self.trusted
        if self.has_authority:
            raise failures.needs_openssh("host certificates")
        if _keys(self._lines):
            raise self.changed(fingerprint)
        if not self.accept_new:
            raise failures.unknown_key(fingerprint)
        name = self._name
        if self.settings.enabled("hashknownhosts"):
            name = _hashed(name, os.urandom(20))
        self.append(f"{name} {key}\n")
        return [key]

    def changed(self, new_fingerprint: str) -> HostError:
        paths = {line.path for line in self._lines if not line.marker}
        commands = (shlex.join(["ssh-keygen", "-R", self._name, "-f", path]) for path in paths)
        return HostError(
            "the host key has changed, so this may be another machine",
            fingerprint=new_fingerprint,
            remove="\n".join(sorted(commands)),
            next="ask the host's owner; "
            "if the change is real, remove the old key and accept the new",
        )

    def _find(self, name: str) -> Iterator[_Line]:
        for path in self.settings.user_known_hosts + self.settings.global_known_hosts:
            if not os.path.isfile(path):
                continue
            if not os.access(path, os.R_OK):
                raise HostError("cannot read known_hosts", file=path, next="check its permissions")
            for text in Path(path).read_text("latin-1").split("\n"):
                words = text.split()
                marker = words.pop(0) if words and words[0].startswith("@") else ""
                if len(words) >= 3 and words[0][0] != "#" and _matches(words[0], name.lower()):
                    yield _Line(marker, f"{words[1]} {words[2]}", path)

    def append(self, line: str) -> None:
        for path in self.settings.user_known_hosts[:1]:
            fix = "make the file writable, or name another as known_hosts in the inventory"
            with os_errors_as(HostError, "cannot record the host key", file=path, next=fix):
                os.makedirs(os.path.dirname(os.path.abspath(path)), 0o700, exist_ok=True)
                with open(path, "a+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    file.seek(0)
                    # A last line without its newline would swallow the new one.
                    gap = "" if file.read()[-1:] in (b"", b"\n") else "\n"
                    file.write((gap + line).encode())


def _keys(lines: list[_Line], marker: str = "") -> list[str]:
    return list(dict.fromkeys(line.key for line in lines if line.marker == marker))


def _matches(field: str, name: str) -> bool:
    """Matches a name against a hashed one, or a list of patterns in which `!` excludes."""
    if field.startswith("|1|"):
        try:
            return field == _hashed(name, base64.b64decode(field.split("|")[2]))
        except ValueError:
            return False
    matching = [p for p in field.lower().split(",") if _fits(p.removeprefix("!"), name)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _fits(pattern: str, name: str) -> bool:
    if "*" in pattern or "?" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))  # ssh has no [ranges]
    return pattern == name


def _hashed(name: str, salt: bytes) -> str:
    digest = hmac.digest(salt, name.encode(), "sha1")
    return f"|1|{base64.b64encode(salt).decode()}|{base64.b64encode(digest).decode()}"
