"""The packages that travel with a job: which are wanted, and which wheels each host gets.

`requirements` spells all that users give as requirements, which uv then reads. `resolution` looks
up the choice for them, or has `solver` make one from what is installed here and what `uv` fetches
under the user's `settings`. Either way a package is an installed distribution, which `archives`
packs for the hosts.
"""

import hashlib
import re

# A password may hold a quote, an @, and either a blank or a slash.
_URL = re.compile(r"(?<!file)://(?:[^/\n]*\S@)?(?:\S*@)?(?P<host>[\w.:\[\]-]*)\S*", re.ASCII)
WITHHELD = "/****"
MAY_BE_PATH = re.compile(r"^[.~]|/|\.(txt|in|toml|lock|gz|zip)$")  # rather than a requirement


def without_secrets(text: str) -> str:
    """Cuts each URL down to its host, since a login, a path and a query may all hold a token."""
    return _URL.sub(rf"://\g<host>{WITHHELD}", text)


def short_digest(content: object, digits: int = 24) -> str:
    """Digests plain values, for a file's name or a stored key."""
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:digits]
