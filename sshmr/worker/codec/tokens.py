"""What the key and value codecs share: a way to fit any text or number into one token."""

import re
from decimal import Decimal

SEPARATOR = b"\x0b"
MAX_DEPTH = 100
CONTROLS = bytes(range(0x0E))

# An escape sorts where the byte it stands for did: above SEPARATOR and below all plain bytes.
# The escape byte itself comes first, so that no escape is escaped again.
_ESCAPES = {
    bytes([byte]): bytes([0x0C, byte + 0x40]) for byte in sorted(CONTROLS, key=lambda b: b != 0x0C)
}
_has_control = re.compile(rb"[\x00-\x0d]").search
_UNESCAPES = {escaped: byte for byte, escaped in _ESCAPES.items()}
_SHORT = 100  # below this, one search is quicker than one for each control byte


def escape(data: bytes) -> bytes:
    """Removes TAB, LF, CR and SEPARATOR, and keeps the order of byte strings."""
    if len(data) < _SHORT and _has_control(data) is None:
        return data
    for byte, escaped in _ESCAPES.items():
        data = data.replace(byte, escaped)
    return data


def unescape(token: bytes) -> bytes:
    """Undoes `escape`, in one pass for each kind of escape that the token has."""
    if 0x0C not in token:
        return token
    at = -1
    while (at := token.find(0x0C, at + 1)) >= 0:
        escaped = token[at : at + 2]
        if (byte := _UNESCAPES[escaped]) != b"\x0c":
            token = token.replace(escaped, byte)
    return token.replace(_ESCAPES[b"\x0c"], b"\x0c")


def escape_text(text: str) -> bytes:
    # UTF-8 sorts by code point, and "surrogatepass" keeps that true of lone surrogates.
    return escape(str.encode(text, "utf-8", "surrogatepass"))


def unescape_text(token: bytes) -> str:
    return unescape(token).decode("utf-8", "surrogatepass")


def format_int(number: int) -> bytes:
    try:
        return b"%d" % number
    except ValueError:  # past Python's limit on digits, which does not bind Decimal
        return str(Decimal(number)).encode()


def parse_int(digits: bytes) -> int:
    try:
        return int(digits)
    except ValueError:
        if not digits.lstrip(b"-").isdigit():
            raise
        return int(Decimal(digits.decode()))


def type_name(value: object) -> str:
    kind = type(value)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    return module + kind.__qualname__
