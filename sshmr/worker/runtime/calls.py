"""Calls to a worker, as both ends see them."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable, Generic, NamedTuple, TypedDict, TypeVar

from sshmr.worker.errors import Failure
from sshmr.worker.runtime.context import Context

if TYPE_CHECKING:
    from typing import Concatenate, Mapping, ParamSpec, Sequence

    P = ParamSpec("P")

R = TypeVar("R")


class Invocation(NamedTuple):
    """A request as it travels. `Session.run` explains the last four fields."""

    module: str
    name: str
    args: Sequence[object]
    kwargs: Mapping[str, object]
    timeout: float = 0
    inline: bool = False
    slot: bool = False
    variables: Mapping[str, str] = {}


class Outcome(TypedDict, total=False):
    """How a call ended: with either a result or a problem."""

    result: Any
    problem: dict[str, Any]  # the fields of the scheduler's Problem, less the host
    log: str
    counters: dict[str, int]


class Request(Generic[R]):
    """An operation with its arguments."""

    def __init__(
        self, operation: Callable[Concatenate[Context, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self.operation: Callable[..., R] = operation
        self.call = Invocation(operation.__module__, operation.__name__, args, kwargs)


def perform(call: Invocation, context: Context) -> Outcome:
    try:
        operation = getattr(import_module(call.module), call.name)
        return {"result": operation(context, *call.args, **call.kwargs)}
    except BaseException as error:
        return outcome_of(error, context.workspace.work_dir)


def outcome_of(error: BaseException, work_dir: str) -> Outcome:
    if isinstance(error, Failure):
        problem = {"kind": error.kind, "message": error.message, "details": error.details}
        return {"problem": {**problem, **error.culprit}}
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        details = {"folder": work_dir, "next": "free some space, or set another work_dir"}
        return {"problem": {"kind": "disk-full", "message": "the disk is full", "details": details}}
    import traceback

    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return outcome_of(Failure(f"the worker failed: {error}", traceback=trace), work_dir)


def read_file(context: Context, path: str, offset: int, size: int) -> bytes:
    """Reads from the job's folder. A short or missing file is no error: a digest will show it."""
    with suppress(FileNotFoundError), open(context.workspace.path(path), "rb") as file:
        return os.pread(file.fileno(), size, offset)
    return b""


def write_file(context: Context, path: str, offset: int, data: bytes) -> None:
    descriptor = os.open(context.workspace.path(path), os.O_WRONLY | os.O_CREAT, 0o600)
    with open(descriptor, "wb") as file:
        file.seek(offset)
        file.write(data)
