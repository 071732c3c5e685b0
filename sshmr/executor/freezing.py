"""Pickles a call as it is submitted. Its large parts become files that each host gets once."""

import hashlib
import pickle
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

from sshmr.coordinator.client import Client
from sshmr.job import pickling
from sshmr.job.pickling.items import Freezer, Frozen
from sshmr.job.pickling.pickler import Call
from sshmr.job.pickling.reach import ATOMS
from sshmr.shipping import kept
from sshmr.worker.unpickling.calls import read_kept

LARGE_BYTES = 1 << 20
MANY_ITEMS = 10_000


class FrozenCall(NamedTuple):
    name: str  # of its function
    frozen: Frozen
    digests: list[str]  # of its large parts
    holds: ExitStack  # keeps those on the hosts


class _KeptPart(Call):
    def __len__(self) -> int:
        return 0  # of the batch that it travels in


def in_one_piece(value: object) -> object:
    """Has a long collection of plain values pickled apart, since a pickle cuts it anywhere."""
    if isinstance(value, list | tuple | set | dict) and len(value) > MANY_ITEMS:
        parts = chain(value, value.values()) if isinstance(value, dict) else value
        if type(value).__module__ == "builtins" and ATOMS.issuperset(map(type, parts)):
            return Call(pickle.loads, pickle.dumps(value, 5))
    return value


class CallFreezer(Freezer):
    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        self._recent: deque[tuple[bytes, str]] = deque(maxlen=4)  # large parts, with their digests

    def freeze_call(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> FrozenCall:
        call = fn, tuple(map(in_one_piece, args)), {k: in_one_piece(v) for k, v in kwargs.items()}
        self._digests: list[str] = []
        with ExitStack() as self._holds, pickling.explained(self, "an argument"):
            self.forget()
            frozen = self.freeze(call)
            name = getattr(fn, "__qualname__", type(fn).__name__)
            return FrozenCall(name, frozen, self._digests, self._holds.pop_all())

    def reducer_override(self, thing: Any) -> Any:
        if type(thing).__name__ == "memmap" and thing.flags.writeable and thing.mode != "c":
            raise TypeError("writes to a memmap would not reach its file; open it with mode='r'")
        return super().reducer_override(thing)

    def _keep(self, data: Any, parts: list[Any]) -> None:
        if len(data) < LARGE_BYTES:
            return parts.append(bytes(data))
        # Comparing is far quicker than hashing, and also sees a change in place.
        same = (one for one in self._recent if len(one[0]) == len(data) and one[0].startswith(data))
        if not (found := next(same, None)):
            self._recent.append(found := (bytes(data), hashlib.sha256(data).hexdigest()))
        content, digest = found
        hold = kept(self._client, digest, lambda path: path.write_bytes(content))
        self._holds.enter_context(hold)
        self._digests.append(digest)
        parts.append(_KeptPart(read_kept, digest))
