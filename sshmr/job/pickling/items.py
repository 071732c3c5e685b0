"""Gives each item of the input a copy of its own, as it was when it was yielded.

Items travel in batches, and one pickle of a batch would keep whatever its items share. So they are
frozen, each into a pickle of its own, unless they plainly share nothing.
"""

import datetime
import enum
import gc
import numbers
import pathlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from sshmr.errors import UsageError
from sshmr.job.pickling.pickler import Call, Pickler, is_by_value, is_callers
from sshmr.job.pickling.reach import ATOMS
from sshmr.worker.codec.tokens import type_name
from sshmr.worker.jobapi import Once
from sshmr.worker.unpickling import functions
from sshmr.worker.unpickling.namespaces import definition, thaw
from sshmr.worker.unpickling.paths import MAX_FILES
from sshmr.worker.unpickling.settings import same_versions

_CONTAINERS = frozenset((tuple, list, dict, set, frozenset))
_UNCHANGING = type, enum.Enum, numbers.Number, datetime.date, pathlib.PurePath


class Frozen(NamedTuple):
    chunks: list[bytes]  # of the pickle
    buffers: list[bytes]  # of its arrays
    definitions: list[Any]  # which many items use, and one pickle carries for them all

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks + self.buffers))


class Freezer(Pickler):
    """Keeps equal chunks and buffers once, since many items may hold one large object."""

    def __init__(self) -> None:
        file = SimpleNamespace(write=lambda chunk: self._keep(chunk, self._frozen.chunks))
        super().__init__(file, False, lambda data: self._keep(data.raw(), self._frozen.buffers))
        self._kept: dict[bytes, bytes] = {}

    def freeze(self, item: Any) -> Frozen:
        self.memo: dict[int, Any] = {}
        self._frozen = Frozen([], [], [])
        self.kinds.clear()
        self.dump(item)
        self._frozen.definitions.extend(same_versions(self.kinds))
        return self._frozen

    def forget(self) -> None:
        """Lets go of all that earlier items held, as a freezer with a long life must."""
        for notes in self.seen_classes, self.definitions, self.met, self.captured, self._namespaces:
            notes.clear()

    def snapshot(self, item: Any) -> Any:
        """What stands for the item as it is now: itself, a flat copy, or a `Frozen`."""
        if (kind := type(item)) in ATOMS:
            return item
        if kind in _CONTAINERS and ATOMS.issuperset(map(type, gc.get_referents(item))):
            return kind(item)
        with suppress(Exception):  # it fails again when it is sent, and is explained there
            return self.freeze(item)
        return item

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is CellType:
            with suppress(ValueError):  # a variable that has no value yet
                return functions.make_cell, (), (None, {"cell_contents": thing.cell_contents})
        if type(thing) is not Once and not is_callers(thing):
            return super().reducer_override(thing)
        self._frozen.definitions.append(thing)
        index = len(self._frozen.definitions) - 1
        if type(thing) is FunctionType and thing.__closure__ and is_by_value(thing):
            return functions.with_closure, (Call(definition, index), thing.__closure__)
        return definition, (index,)

    def _keep(self, data: Any, parts: list[bytes]) -> None:
        data = bytes(data)
        parts.append(self._kept.setdefault(data, data))


def restore(snapshot: Any) -> Any:
    return thaw(*snapshot) if type(snapshot) is Frozen else snapshot


def paths_in(items: Iterable[Any]) -> set[str]:
    """The possible paths in and just inside the first items. No more files than that can travel."""
    level = [restore(item) for item in islice(items, MAX_FILES) if not is_large(item)]
    texts = set[str]()
    for _ in range(4):
        texts.update(str(part) for part in level if isinstance(part, str | pathlib.PurePath))
        holders = (part for part in level if _is_plain(type(part)))
        level = list(islice(chain.from_iterable(map(gc.get_referents, holders)), 10 * MAX_FILES))
    folders = {folder.name for folder in pathlib.Path().glob("*/")}
    return {text for text in texts if "/" in text or "." in text or text in folders}


def is_large(snapshot: Any) -> bool:
    return type(snapshot) is Frozen and snapshot.size > 1 << 16


def share_nothing(values: Sequence[Any]) -> bool:
    """Walks plain data level by level, and gives up at any other object."""
    if type_name(values) == "numpy.ndarray" and not values.dtype.hasobject:  # type: ignore[attr-defined]
        return True
    if len(values) == 1:
        return type(values[0]) is not Frozen
    seen: set[int] = set()
    while kinds := {k for k in set(map(type, values)) - ATOMS if not issubclass(k, _UNCHANGING)}:
        if not all(map(_is_plain, kinds)):
            return False
        values = [value for value in values if type(value) in kinds]
        expected = len(seen) + len(values)
        seen.update(map(id, values))
        if len(seen) < expected:
            return False
        values = gc.get_referents(*values)
    return True


def _is_plain(kind: type) -> bool:
    is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "_fields")
    return kind in _CONTAINERS or (is_record and kind is not Frozen)


def may_reuse_items(values: Iterable[Any]) -> bool:
    """Whether an item could change when the next one is taken, as with a generator."""
    return type(values) not in (*_CONTAINERS, range) and type_name(values) != "numpy.ndarray"


def items_of(data: Iterable[Any]) -> Iterable[Any]:
    """The data's items. A table's are its rows as dicts, where iterating would give columns."""
    table: Any = data
    homes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    if ("polars", "DataFrame") in homes:
        return list(table.iter_rows(named=True))
    if ("pandas", "DataFrame") in homes:
        names, rows = list(table.columns), partial(table.to_dict, "records")
    elif homes & {("pyarrow", "Table"), ("pyarrow", "RecordBatch")}:
        names, rows = table.column_names, table.to_pylist
    elif type(data).__name__ in ("DataFrame", "LazyFrame"):
        raise UsageError(
            f"the rows of a {type_name(data)} cannot be read",
            next="give a DataFrame of pandas or polars, an Arrow table, or a list of rows",
        )
    else:
        return data
    if len(set(names)) < len(names):
        raise UsageError("two columns of the table have one name", next="rename one")
    return list(rows())
