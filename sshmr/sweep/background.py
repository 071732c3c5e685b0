"""Runs a sweep's job in a thread, so that it goes on while the caller works on a result."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from sshmr.errors import Interrupted, UsageError
from sshmr.sweep.outcomes import Outcomes

GRACE_SECONDS = 1  # for tasks that have sent all their results, and whose processes may stay


class BackgroundJob:
    """Leaving its block ends the job, and waits for its hosts to be tidied."""

    def __init__(self, run: Callable[[], None], outcomes: Outcomes) -> None:
        self._run, self._outcomes = run, outcomes
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self._pid = os.getpid()

    def __enter__(self) -> None:
        atexit.register(self._stop)  # a script may end with the generator half read
        threading.Thread(target=self._serve, name="sshmr-sweep", daemon=True).start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._ended.wait(GRACE_SECONDS)
        finally:
            self._stop()
            atexit.unregister(self._stop)

    def error(self) -> BaseException:
        """Why the job ended before its work was done."""
        assert self._error
        if not isinstance(self._error, Interrupted):
            return self._error
        return UsageError(
            "the client was closed before the sweep ended",
            next="take the results inside the client's with block",
        )

    def _serve(self) -> None:
        try:
            self._run()
        except BaseException as error:
            self._error = error
        finally:
            self._ended.set()
            self._outcomes.end()

    def _stop(self) -> None:
        if self._pid != os.getpid():  # a fork has no thread to wait for
            return
        self._outcomes.is_abandoned = True
        with suppress(RuntimeError):  # the loop has closed
            self._outcomes.on_change()
        # The garbage collector may close the generator in a thread that the job needs.
        if not threading.current_thread().name.startswith("sshmr-"):
            while not self._ended.wait(0.2):
                pass
