"""Writes any text as one field of one line."""

import re

_MISREADABLE_BACKSLASH = re.compile(r"\\(?=[tnr\\\t\n\r])")


def escape(text: str) -> str:
    r"""Write TAB, LF and CR as \t, \n and \r. Different texts never give the same result.

    A backslash is doubled only where it would read as an escape, so C:\dir stays as it is.
    """
    if "\\" in text:
        text = _MISREADABLE_BACKSLASH.sub(r"\\\\", text)
    if "\t" in text or "\n" in text or "\r" in text:
        return text.replace("\t", r"\t").replace("\n", r"\n").replace("\r", r"\r")
    return text
