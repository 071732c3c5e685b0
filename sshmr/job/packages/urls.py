"""Keeps the secrets in packages' URLs out of messages and records."""

import re

# A password may hold a quote, an @, and either a blank or a slash.
_URL = re.compile(r"(?<!file)://(?:[^/\n]*\S@)?(?:\S*@)?(?P<host>[\w.:\[\]-]*)\S*", re.ASCII)
WITHHELD = "/****"


def without_secrets(text: str) -> str:
    """Cuts each URL down to its host, since a login, a path and a query may all hold a token."""
    return _URL.sub(rf"://\g<host>{WITHHELD}", text)
