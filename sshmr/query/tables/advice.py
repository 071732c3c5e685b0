"""Rewords advice for a query's user. Readers and listings give it in the terms of `sshmr run`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from sshmr.errors import SshmrError

_IN_SQL = {
    r"--header-line 0": "header = false",
    r"--header-line [\d,]*\d": "header = true",
    r"the header's line with --header-line": "the number of lines above the header with skip",
    r"--header-line": "skip",
    r"--delimiter": "delim",
    r"(a header needs a name for each column|name every column, in a header of one row)": (
        "names = [...] names a column that the header does not"
    ),
    r"--encoding ((?:utf|cp)[\w-]+)": r"encoding = '\1'",
    r"its --encoding": "its encoding",
    r"--encoding": "the option encoding",
    r"--record-start": "record_start",
    r", or hand it to the mapper with --format .*": ", or read Parquet with read_parquet",
    r", or read it in one piece with --format .*": "",
    r"--source ('[^']*')": r"source(\1)",
    r"--shared-input in place of -i": "shared('GLOB') in place of 'GLOB'",
    r"use -i to": "leave out shared() to",
    r"`run` has --upload and SQL has": "write",
}


@contextmanager
def in_sql_terms() -> Iterator[None]:
    try:
        yield
    except SshmrError as error:
        for pattern, words in _IN_SQL.items() if "next" in error.details else ():
            error.details["next"] = re.sub(pattern, words, error.details["next"])
        if re.search("Overflow in .* DECIMAL|Needed scale", error.message):
            error.advise("a column is DECIMAL where a DOUBLE would round it: write column::DOUBLE")
        if zoneless := re.search(r"string '(.* without a zone, .*)' to BOOL", error.message):
            error.message = zoneless[1]
            error.advise("write text::TIMESTAMP AT TIME ZONE 'Area/City', with the host's zone")
        raise
