"""Turns an exception in the user's code into a failure that shows their own traceback."""

import errno
import os
from contextlib import contextmanager
from typing import Iterator, Mapping

from sshmr.worker.errors import Failure, Refusal
from sshmr.worker.packages.imports import advice_on_missing


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Explains a failure of the job's code while it is being loaded."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Refusal(
            f"the job needs the module {error.name}, which the host's Python lacks",
            module=error.name or "",
            next=advice_on_missing(error.name or "PACKAGE"),
        ) from None
    except BaseException as error:
        raise user_failure(error, {}, what) from None


def user_failure(error: BaseException, roles: Mapping[object, str], default: str) -> BaseException:
    """Returns a Failure with the user's frames alone. `roles` names their functions by code."""
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if isinstance(error, Failure) or full:
        return error
    import traceback

    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    role = next((roles[frame.f_code] for frame in frames if frame.f_code in roles), default)
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(user_failure.__code__.co_filename) + os.sep
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    # With no frame of theirs, the call itself failed, or what came back was no series of pairs.
    misfit = not report.stack and isinstance(error, (TypeError, ValueError))
    hint = "mapper(key, value) and reducer(key, values) each `yield key, value`"
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    advice = advice_on_missing(missing) if missing else ""
    if type(error).__module__ == "bdb" and "PYTHONBREAKPOINT" not in os.environ:
        advice = "breakpoint() works in a rehearsal on this machine: add --sample 5, without hosts"
    return Failure(
        f"the {role} failed",
        traceback="".join(report.format()).rstrip()[-8000:],
        hint=hint if misfit else "",
        next=advice,
    )
