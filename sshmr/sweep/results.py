"""Turns what a host sent into a result or an exception. It alone unpickles, and only with trust."""

import io
import pickle
import reprlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from typing import Any

import msgspec

from sshmr.errors import ItemFailed
from sshmr.job.pickling.classes import class_of
from sshmr.sweep.outcomes import ItemProblem
from sshmr.wording import one_line, printable
from sshmr.worker.codec.ranges import FileRange, decode_range
from sshmr.worker.codec.values import decode_value, shipped_classes
from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.unpickling.calls import PICKLED
from sshmr.worker.unpickling.settings import check_version

_Pickled = tuple[str, bytes, bytes, dict[str, str]]
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxtuple = _brief.maxlist = _brief.maxdict = 20


class RemoteTraceback(Exception):
    """The cause of an exception that was raised on a host."""


class _ResultUnpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> object:
        return class_of(name) or getattr(sys.modules["__main__"], name)


def decode_result(data: bytes | FileRange, classes: Sequence[type], is_trusted: bool) -> Any:
    before = shipped_classes.set(classes)
    try:
        if data[:1] == PICKLED:
            return _load(decode_value(data[1:]), is_trusted)
        return decode_value(data) if isinstance(data, bytes) else decode_range(data)
    finally:
        shipped_classes.reset(before)


def _load(parts: object, is_trusted: bool) -> Any:
    try:
        reason, content, magic, versions = msgspec.convert(parts, _Pickled)
        if not is_trusted:
            advice = "pass trusted=True, with which whoever controls a host can run code here"
            raise Refusal(f"{reason} without trusted=True", next=advice)
        if magic not in (b"", MAGIC_NUMBER):
            raise Refusal("the result holds a function, and the host has another Python")
        for package, version in versions.items():
            check_version(package, version)
        return _ResultUnpickler(io.BytesIO(content)).load()
    except Failure:
        raise
    except Exception as error:  # whatever an object's own __setstate__ raises
        raise Failure(f"the result cannot be unpickled: {error!r}") from None


def item_failed(subject: str, item: object, position: int, problem: ItemProblem) -> ItemFailed:
    host = f" on {problem.host}" if problem.host else ""
    failed = ItemFailed(one_line(f"{subject} {_brief.repr(item)} failed{host}: {problem.message}"))
    failed.details = {one_line(k): printable(text) for k, text in problem.details.items() if text}
    failed.item, failed.position, failed.host = item, position, problem.host
    return failed


def raised(problem: ItemProblem, classes: Sequence[type], is_trusted: bool) -> BaseException | None:
    """Returns the function's own exception, where it raised one that can be had here."""
    with suppress(Failure):
        error = decode_result(problem.error, classes, is_trusted) if problem.error else None
        if isinstance(error, BaseException):
            texts = (problem.details.get(label, "") for label in ("traceback", "output"))
            error.__cause__ = RemoteTraceback(printable("\n".join([f"on {problem.host}", *texts])))
            return error
    return None
