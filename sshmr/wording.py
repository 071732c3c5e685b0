"""Figures and users' text, written for people. A name, a key or stderr must stay text."""

import re

from sshmr.errors import UsageError

# Controls other than tab and newline, marks that reorder text, and bytes that were no UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    def spelled(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\x{code & 0xFF:02x}" if code < 0x100 or code >> 8 == 0xDC else f"\\u{code:04x}"

    return _UNSAFE.sub(spelled, text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def size(count: float) -> str:
    power = sum(count >= 1024**n for n in range(1, 6))
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{count:.0f} B"


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{hours}:{rest:02}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def parse_size(flag: str, text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.strip().lower())):
        raise UsageError(f"{text!r} is not a size", next=f"write {flag} 512M or {flag} 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
