"""A sweep's items: how they travel, and how their results enter and leave the checkpoint."""

from __future__ import annotations

import functools
import hashlib
import marshal
from collections.abc import Sequence
from typing import Any

from sshmr.job import pickling
from sshmr.sweep.checkpoint import Checkpoint, Stored, item_keys
from sshmr.worker.codec.values import decode_value, shipped_classes

_IMMUTABLE = frozenset((int, float, str, bytes, bool, type(None)))


def _digest(item: Any) -> str:
    """Most items are atoms or flat collections of them, for which marshal is ten times as quick."""
    kind = type(item)
    parts = (*item, *item.values()) if kind is dict else item if kind in (tuple, list) else (item,)
    if _IMMUTABLE.issuperset(map(type, parts)):
        return hashlib.sha256(marshal.dumps(item, 2)).hexdigest()  # later versions record identity
    return pickling.fingerprint(item)


class Items:
    """An item is pickled only when it is sent, since many may share one large object."""

    def __init__(
        self, values: Sequence[Any], classes: list[type], checkpoint: Checkpoint | None
    ) -> None:
        self.values, self._checkpoint = values, checkpoint
        self._classes = classes  # results refer to them by position
        self._digest_of = functools.cache(pickling.fingerprint)  # for classes
        self._digests: list[str] = []
        self._keys: list[bytes | None] = []

    def look_up(self) -> dict[int, Stored]:
        """The results that the checkpoint has, by position."""
        if self._checkpoint is None:
            return {}
        self._digests = list(map(_digest, self.values))
        self._keys = list(item_keys(self._digests))
        found = self._checkpoint.load()
        return {position: found[key] for position, key in enumerate(self._keys) if key in found}

    def dump(self, positions: list[int]) -> bytes:
        values = [self.values[position] for position in positions]
        content = pickling.dump_data((positions, values), self._classes)
        for position, value in zip(positions, values, strict=True) if self._checkpoint else ():
            is_mutable = type(value) not in _IMMUTABLE
            if is_mutable and _digest(value) != self._digests[position]:
                self._keys[position] = None  # the caller has changed it since it was looked up
        return content

    def save(self, results: list[tuple[int, bytes]]) -> None:
        if self._checkpoint and results:
            keyed = ((self._keys[position], result) for position, result in results)
            classes = list(map(self._digest_of, self._classes))
            self._checkpoint.add([(key, result) for key, result in keyed if key], classes)

    def decode(self, position: int, result: bytes | Stored) -> Any:
        classes = self._classes
        if isinstance(result, Stored):
            assert self._checkpoint
            classes = self._classes_of(position, result)
            result = self._checkpoint.read(result)
        before = shipped_classes.set(classes)
        try:
            return decode_value(result)
        finally:
            shipped_classes.reset(before)

    def _classes_of(self, position: int, stored: Stored) -> list[type]:
        """An earlier call may have met the classes in another order, and others besides."""
        if not stored.classes:
            return []
        found = list(self._classes)
        if type(item := self.values[position]) not in _IMMUTABLE:
            pickling.dump_data(item, found)
        by_digest = {self._digest_of(kind): kind for kind in found}
        return [by_digest.get(digest, type(None)) for digest in stored.classes]
