"""How to run OpenSSH's client unattended, what its complaints mean, and when to try again."""

from __future__ import annotations

import math
import random
import re
import time
from typing import Iterable, Iterator, Literal

Cause = Literal[
    "revoked-key",
    "changed-key",
    "unknown-key",
    "refused",
    "unknown-address",
    "unreachable",
    "silent",
    "no-scp",
    "proxy",
    "dropped",
]

# A user's configuration is written for interactive logins, so these overrule it.
_UNATTENDED = (
    "-oBatchMode=yes",
    "-oForwardAgent=no",
    "-oForwardX11=no",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    "-oLogLevel=VERBOSE",  # tells a drop before the login from one after it
)
# An older client would refuse these, so they are overruled only where `ssh -G` shows them.
_NEWER = {
    "remotecommand": "none",
    "stdinnull": "no",
    "forkafterauthentication": "no",
    "sessiontype": "default",
}
_FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")  # half the others' CPU
# The host never answered, so any refusal in the same text is a jump host's.
BEFORE_LOGIN = "exchange_identification"
# The first match counts. A jump host's failure is followed by the same lines as a drop.
_SIGNS: dict[Cause, str] = {
    "revoked-key": r"REVOKED HOST KEY|revoked by file",
    "changed-key": r"IDENTIFICATION HAS CHANGED",
    "unknown-key": r"host key is known|Host key verification failed",
    "refused": r"Permission denied \(|Too many authentication failures",
    "unknown-address": r"Could not resolve hostname",
    "unreachable": r"(?:connect to host .* port \d+|open failed: [^:]*): (.+)",
    "silent": r"timed out during banner exchange",
    "no-scp": r"scp: (?:[Cc]ommand )?not found|Unknown command:? '?scp",
    "proxy": rf"(?s)(?:not found|No such file|Connection refused).*{BEFORE_LOGIN}",
    "dropped": BEFORE_LOGIN,
}


def parse_configuration(listing: str) -> dict[str, list[str]]:
    """Parses what `ssh -G` printed. An option such as identityfile may have several values."""
    options: dict[str, list[str]] = {}
    for line in listing.splitlines():
        option, _, value = line.partition(" ")
        options.setdefault(option, []).append(value)
    return options


def unattended_options(configured: dict[str, list[str]]) -> list[str]:
    newer = (f"-o{name}={value}" for name, value in _NEWER.items() if name in configured)
    ciphers = (",".join(fastest_first(text.split(","))) for text in configured.get("ciphers", []))
    return [*_UNATTENDED, *newer, *(f"-oCiphers={text}" for text in ciphers)]


def fastest_first(ciphers: Iterable[str]) -> list[str]:
    return sorted(ciphers, key=lambda cipher: cipher not in _FAST_CIPHERS)


def diagnose(stderr: str) -> Cause | None:
    return next((cause for cause, sign in _SIGNS.items() if re.search(sign, stderr)), None)


def why_unreachable(stderr: str) -> str:
    found = re.search(_SIGNS["unreachable"], stderr)
    return found[1].strip() if found else "timed out"


def pauses(pause: float = 0.1, longest: float = 2, patience: float = math.inf) -> Iterator[float]:
    """Yields a `pause` that doubles, with jitter so that many who failed together return apart.

    They end `patience` seconds after the first one is taken.
    """
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        yield random.uniform(pause, 2 * pause)
        pause = min(2 * pause, longest)
