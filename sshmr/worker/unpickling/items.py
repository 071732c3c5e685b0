"""Loads objects that were pickled one by one, so that each is a copy of its own."""

from __future__ import annotations

import pickle
from contextvars import ContextVar
from typing import Any, Sequence

_definitions: ContextVar[Sequence[Any]] = ContextVar("definitions")


def thaw(chunks: Sequence[bytes], buffers: Sequence[bytes], definitions: Sequence[Any]) -> Any:
    """Takes the parts of a `sshmr.job.pickling.items.Frozen`."""
    _definitions.set(definitions)
    return pickle.loads(b"".join(chunks), buffers=map(bytearray, buffers))


def definition(index: int) -> Any:
    """A class, function or module to which the pickle refers."""
    return _definitions.get()[index]
