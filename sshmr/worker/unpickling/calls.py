"""The function of an executor's job: each item is one call."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable, Sequence

from sshmr.worker.unpickling.results import ToPickle

kept_paths: dict[str, str] = {}  # of the large arguments that the host holds, by digest
_definitions: list[Any] = []


def read_kept(digest: str) -> bytes:
    with open(kept_paths[digest], "rb") as file:
        return file.read()


def definition(index: int) -> Any:
    """A function that came with the job, and so need not come with each call."""
    return _definitions[index]


class Caller:
    def __init__(
        self, definitions: list[Any], initializer: Callable[[], object] | None, is_trusted: bool
    ) -> None:
        _definitions[:] = definitions
        self._initializer, self._is_trusted = initializer, is_trusted
        self._error: BaseException | None = None
        self._restore: Callable[[], object] = lambda: None

    def __call__(self, call: tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]) -> Any:
        if initializer := self._initializer:
            self._initializer = None
            try:
                self._restore = _surroundings_after(initializer)
            except BaseException as error:
                self._error = error
        if self._error:
            from concurrent.futures.process import BrokenProcessPool

            raise BrokenProcessPool("the initializer failed") from self._error
        self._restore()
        function, arguments, keywords = call
        result = function(*arguments, **keywords)
        # Only a pickle keeps what its parts share.
        is_whole = self._is_trusted and type(result) in (list, tuple, dict)
        return ToPickle(result) if is_whole else result


def _surroundings_after(initializer: Callable[[], object]) -> Callable[[], None]:
    """Runs it, and returns a function that repeats its changes, since each task starts afresh."""
    variables, path, folder = dict(os.environ), sys.path[:], os.getcwd()
    initializer()
    changed = dict(os.environ.items() - variables.items())
    removed, new_path, new_folder = variables.keys() - os.environ.keys(), sys.path[:], os.getcwd()

    def restore() -> None:
        os.environ.update(changed)
        for name in removed:
            os.environ.pop(name, None)
        if new_path != path:
            sys.path[:] = new_path
        if new_folder != folder:
            os.chdir(new_folder)

    return restore
