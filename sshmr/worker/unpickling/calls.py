"""The function of an executor's job: each item is one call."""

from __future__ import annotations

from typing import Any, Callable, Sequence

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
        self,
        definitions: list[Any],
        initializer: Callable[..., object] | None,
        initargs: Sequence[Any],
    ) -> None:
        _definitions[:] = definitions
        self._initializer, self._initargs = initializer, initargs
        self._error: BaseException | None = None

    def __call__(self, call: tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]) -> Any:
        if initializer := self._initializer:
            self._initializer = None
            try:
                initializer(*self._initargs)
            except BaseException as error:
                self._error = error
        if self._error:
            from concurrent.futures.process import BrokenProcessPool

            raise BrokenProcessPool("the initializer failed") from self._error
        function, arguments, keywords = call
        return function(*arguments, **keywords)
