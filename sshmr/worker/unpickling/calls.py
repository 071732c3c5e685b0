"""The calls of an executor's job, one for each item, and the results of any sweep's function."""

from __future__ import annotations

import gc
import io
import mmap
import os
import sys
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType
from typing import Any, Callable, Sequence

from sshmr.worker.codec.values import can_ship, encode_value
from sshmr.worker.errors import Refusal
from sshmr.worker.unpickling.namespaces import registry
from sshmr.worker.unpickling.settings import same_versions

kept_paths: dict[str, str] = {}  # of the large arguments that the host holds, by digest
_definitions: list[Any] = []
PICKLED = b"K"  # before the encoded reason, pickle and versions. No value starts so


def read_kept(digest: str) -> mmap.mmap:
    """Returns a copy of the file, of which only the pages that are written to cost anything."""
    with open(kept_paths[digest], "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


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
        is_whole = self._is_trusted and type(result) in (list, tuple, dict)  # which is quicker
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


class ToPickle:
    """Marks a value that is to be pickled, although the codec may know its types."""

    def __init__(self, value: object) -> None:
        self.value = value


def keep_shared(function: Callable[[Any], Any], item: object) -> object:
    """Has the result pickled if it holds a mutable object twice, which the codec would copy."""
    level: list[Any] = [result := function(item)]
    seen: set[int] = set()
    while kinds := {
        k for k in set(map(type, level)) if k.__hash__ is None or can_ship(k) or k is tuple
    }:
        level = [part for part in level if type(part) in kinds]
        mutable = [id(part) for part in level if type(part).__hash__ is None]
        if len(seen) + len(mutable) > len(seen := seen.union(mutable)):
            return ToPickle(result)
        level = gc.get_referents(*level)
    return result


def encode_result(value: object) -> bytes:
    """Encodes what a function returns or raises: by the codec if it can, and else as a pickle.

    The pickle is only bytes to the codec. A caller loads it only if it trusts the host.
    """
    try:
        return encode_value(value)
    except Refusal as refusal:
        reason, value = refusal.message, value.value if type(value) is ToPickle else value
    import cloudpickle

    tokens = {id(kind): token for token, kind in registry.classes.items()}
    script = vars(sys.modules["__main__"])
    kinds: set[type] = set()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, thing: object) -> str | None:
            """The script's classes and functions go home by name, to be the caller's own again."""
            kinds.add(type(thing))
            is_scripts = type(thing) is FunctionType and script.get(thing.__name__) is thing
            return thing.__name__ if is_scripts else tokens.get(id(thing))  # type: ignore[attr-defined]

    try:
        Pickler(file := io.BytesIO(), 5).dump(value)
    except Exception as error:  # whatever an object's own __reduce__ raises
        raise Refusal(f"the result cannot be pickled: {error}") from None
    magic, versions = MAGIC_NUMBER * (CodeType in kinds), dict(same_versions(kinds))
    return PICKLED + encode_value((reason, file.getvalue(), magic, versions))
