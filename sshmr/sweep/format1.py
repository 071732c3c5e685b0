"""Reads the keys of checkpoints in format 1, whose files have no mark in their names.

Such a key is a digest of the pickle that would have travelled. `Pickler` must therefore keep
writing the same for a script's functions, which `tests/faults/test_released.py` checks.
"""

import copy
import hashlib
import re
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from sshmr.job.pickling import modules
from sshmr.job.pickling.fingerprint import Digester
from sshmr.job.pickling.pickler import Call
from sshmr.job.pickling.reach import Reach
from sshmr.worker.unpickling import randomness

_FILE = re.compile(r"(?P<key>[0-9a-f]{32})-(?P<nanoseconds>[0-9a-f]+)[0-9a-f]{8}\.results")
_NO_PACKAGES = hashlib.sha256(b"[]").hexdigest()[:24]
# Code with one of these names may run code that never travelled, and so is in no key.
_LOADERS = {"import_module", "__import__", "exec_module", "load_module", "resolve_name", "exec"}
_LOADERS |= {"run_path", "run_module"}


class _Format1Pickler(Digester):
    def __init__(self, thing: object) -> None:
        super().__init__()
        self.libraries: set[str] = set()  # the top-level modules that it refers to
        self.dump_all(thing)
        bits = [source for source in self.generators if source is randomness.bits_of(source)]
        self.dump(Call(randomness.track_generators, bits))

    def persistent_id(self, thing: Any) -> object:
        if type(thing) in (set, frozenset):
            return repr([type(thing), *sorted(map(fingerprint, thing))]).encode()
        if type(thing).__module__ == "pandas._libs.tslibs.offsets":
            return self.persistent_id(thing.freqstr)
        return super().persistent_id(thing)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, (type, FunctionType, ModuleType)):
            self.libraries.add(str(getattr(thing, "__module__", thing.__name__)))
        self.libraries.add(type(thing).__module__)
        return super().reducer_override(thing)

    def reduce_generator(self, thing: Any) -> tuple[Any, ...] | None:
        reduced = super().reduce_generator(thing)
        if reduced and reduced[0] is randomness.make_bits:
            return type(thing), (randomness.draw(copy.deepcopy(thing)),)
        return reduced and reduced[:2]


def fingerprint(thing: object) -> str:
    return _Format1Pickler(thing).digest.hexdigest()


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.results") if _FILE.fullmatch(path.name))


def proven(files: list[Path], function: object, payload: str, env: dict[str, str]) -> list[Path]:
    """The files whose results are sure to be those of this function, in a job without packages or
    random generators, which were seeded by position and may have repeated.

    The key has no versions, so where the function uses an installed package, nothing but sshmr may
    have been installed since. The top level of the caller's modules did not run.
    """
    found = _Format1Pickler((function, (payload, _NO_PACKAGES, sorted(env.items()))))
    renamed = {value.__name__ for _, value in found.captured if type(value) is FunctionType}
    reach = Reach([function])
    if reach.specs or _LOADERS & (reach.names | renamed):
        return []
    tops = {name.partition(".")[0] for name in (*found.libraries, *reach.imports)}
    tops -= {*sys.stdlib_module_names, "sshmr", "cloudpickle"}
    is_own = all(modules.is_own(sys.modules.get(top)) for top in tops)
    installed = 0 if is_own else _latest_installation()
    return [
        path
        for path in files
        if (name := _FILE.fullmatch(path.name))
        and name["key"] == found.digest.hexdigest()[:32]
        and int(name["nanoseconds"], 16) > installed
    ]


def _latest_installation() -> int:
    records = (path for folder in sys.path for path in Path(folder).glob("*.*-info"))
    others = (path for path in records if not path.name.startswith("sshmr-"))
    return max((path.stat().st_ctime_ns for path in others), default=0)
