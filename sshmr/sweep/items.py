"""A sweep's items: how they travel, and how their results enter and leave the checkpoint."""

import functools
import hashlib
import marshal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sshmr.job import pickling
from sshmr.job.pickling.items import Freezer, is_large, items_of, may_reuse_items, restore
from sshmr.job.pickling.reach import ATOMS
from sshmr.sweep import format1
from sshmr.sweep.batches import Batcher
from sshmr.sweep.checkpoint import Checkpoint, Stored, item_keys
from sshmr.sweep.outcomes import Outcomes
from sshmr.sweep.results import decode_result
from sshmr.worker.codec.ranges import FileRange


def _digest(item: Any, fingerprint: Callable[[Any], str]) -> str:
    """Most items are atoms or flat collections of them, for which marshal is ten times as quick."""
    kind = type(item)
    parts = (*item, *item.values()) if kind is dict else item if kind in (tuple, list) else (item,)
    if ATOMS.issuperset(map(type, parts)):
        return hashlib.sha256(marshal.dumps(item, 2)).hexdigest()  # later versions record identity
    return fingerprint(restore(item))


class ItemSource:
    """What a sweep's job needs of its items, which it knows by position."""

    checkpoint: Checkpoint | None = None
    is_open = False  # more may come

    def __len__(self) -> int:
        raise NotImplementedError

    def dump(self, positions: list[int]) -> tuple[bytes, int]:
        """As `pickling.dump_items`."""
        raise NotImplementedError

    def look_up(self, versions: Mapping[str, Iterable[str]], outcomes: Outcomes) -> Batcher:
        """Passes on the results that are stored for these packages, and returns the other items."""
        return Batcher(())

    def has_room(self, batches: int) -> bool:
        """Whether another batch may start while so many are out."""
        return True

    def start(self, position: int) -> bool:
        """Hears that the item is about to run, and tells whether it is still wanted."""
        return True

    def kept_files(self, positions: list[int]) -> set[str]:
        """The digests of the client's kept files that the items need."""
        return set()

    def save(self, results: list[tuple[int, bytes | FileRange]]) -> None:
        pass


class Items(ItemSource):
    """An item of a collection is pickled only when it is sent, and a generator's at once."""

    def __init__(self, given: Iterable[Any], are_returned: bool) -> None:
        """Without `are_returned`, only the snapshot of a generator's large item is kept."""
        self._originals: Sequence[Any]
        self.values: Sequence[Any]
        if may_reuse_items(given := items_of(given)):
            self._originals, self.values, freezer = [], [], Freezer()
            for item in given:
                self.values.append(snapshot := freezer.snapshot(item))
                is_dropped = is_large(snapshot) and not are_returned
                self._originals.append(snapshot if is_dropped else item)
        else:
            self._originals = self.values = given if isinstance(given, range) else list(given)
        self.are_seeds = False  # each item's key decides the random numbers that it gets
        self.classes: list[type] = []  # results refer to them by position
        self._digest_of = functools.cache(pickling.fingerprint)  # for classes and functions
        self._old_digest_of = functools.cache(format1.fingerprint)
        self._fingerprint = functools.partial(pickling.fingerprint, digest_of=self._digest_of)
        self.old_files: Sequence[Path] = ()  # in format 1, with results that still hold
        self._batcher: Batcher | None = None
        self._keys: list[bytes] = []
        self._changed: set[int] = set()  # by the caller, since they were looked up

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, position: int) -> Any:
        """The caller's own object, or a copy where a generator has changed that since."""
        item, snapshot = self._originals[position], self.values[position]
        is_unchanged = item is snapshot or snapshot == Freezer().snapshot(item)
        return restore(item if is_unchanged else snapshot)

    def look_up(self, versions: Mapping[str, Iterable[str]], outcomes: Outcomes) -> Batcher:
        if self._batcher is None:
            packages = pickling.fingerprint({n: sorted(versions[n]) for n in sorted(versions)})
            outcomes.put((stored := self._stored(packages)).items())
            every = range(len(self))
            self._batcher = Batcher([n for n in every if n not in stored] if stored else every)
        return self._batcher

    def _stored(self, packages: str) -> dict[int, Stored]:
        if self.checkpoint or self.are_seeds:
            self._keys = self._keys_by(self._fingerprint)
        if self.checkpoint is None:
            return {}
        stored = {}
        if found := self.checkpoint.load_files(self.old_files, 1):
            keys = self._keys_by(format1.fingerprint)
            stored = {position: found[key] for position, key in enumerate(keys) if key in found}
        found = self.checkpoint.load(packages, self._keys)
        return stored | {n: found[key] for n, key in enumerate(self._keys) if key in found}

    def name_of(self, position: int) -> str:
        """The same in each call, and valid as a file's name."""
        return self._keys[position].decode()

    def _keys_by(self, fingerprint: Callable[[Any], str]) -> list[bytes]:
        return list(item_keys(_digest(value, fingerprint) for value in self.values))

    def dump(self, positions: list[int]) -> tuple[bytes, int]:
        values = [self.values[position] for position in positions]
        labels = [self._keys[position] for position in positions] if self.are_seeds else None
        dumped = pickling.dump_items(labels, values, self.classes)
        may_change = self.checkpoint and self.values is self._originals
        for position, value in zip(positions, values, strict=True) if may_change else ():
            if type(value) not in ATOMS:
                digest = _digest(value, self._fingerprint)
                if self._keys[position][:32] != digest[:32].encode():
                    self._changed.add(position)
        return dumped

    def save(self, results: list[tuple[int, bytes | FileRange]]) -> None:
        if self.checkpoint and results:
            keyed = [(self._keys[n], result) for n, result in results if n not in self._changed]
            self.checkpoint.add(keyed, list(map(self._digest_of, self.classes)))

    def decode(self, position: int, result: bytes | FileRange | Stored, is_trusted: bool) -> Any:
        classes = self.classes
        if isinstance(result, Stored):
            assert self.checkpoint
            classes = self._classes_of(position, result)
            result = self.checkpoint.read(result)
        return decode_result(result, classes, is_trusted)

    def _classes_of(self, position: int, stored: Stored) -> list[type]:
        """An earlier call may have met the classes in another order, and others besides."""
        if not stored.classes:
            return []
        digest_of = self._old_digest_of if stored.path in self.old_files else self._digest_of
        by_digest = {digest_of(kind): kind for kind in self.classes}
        if not by_digest.keys() >= set(stored.classes) and type(self.values[position]) not in ATOMS:
            pickling.dump_data(restore(self.values[position]), found := list(self.classes))
            by_digest = {digest_of(kind): kind for kind in found}
        return [by_digest.get(digest, type(None)) for digest in stored.classes]
