import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.worker.codec.escaping import escape


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("a\tb\r\n", r"a\tb\r\n"),
        (r"C:\dir", r"C:\dir"),
        (r"C:\temp", r"C:\\temp"),
        ("\\\t", r"\\\t"),
        ("end\\", "end\\"),
    ],
)
def test_examples(text, escaped):
    assert escape(text) == escaped


def test_no_two_short_texts_collide():
    texts = ["".join(t) for n in range(6) for t in itertools.product("\\tnr\t\n\rx", repeat=n)]
    assert len(set(map(escape, texts))) == len(texts)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.sampled_from("\\\\tnr\t\n\rxé\udc80")))
def test_escaping_can_be_undone(text):
    meanings = {"t": "\t", "n": "\n", "r": "\r", "\\": "\\"}
    assert not set(escape(text)) & set("\t\n\r")
    assert re.sub(r"\\([tnr\\])", lambda found: meanings[found[1]], escape(text)) == text
