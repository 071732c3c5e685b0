"""Digests of functions and items, by which a checkpoint knows them.

A digest is that of the pickle that would travel, less what differs between two runs of one program
or of one notebook cell. Of an imported module it covers the name and the values that the code
reaches. The checkpoint notes its file when a task loads it.
"""

import hashlib
import sys
from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from sshmr.errors import UsageError
from sshmr.job.pickling.completions import CompletePickler
from sshmr.job.pickling.pickler import Pickler, is_callers
from sshmr.job.pickling.reach import ARGV_READERS, Reach
from sshmr.job.pickling.seeds import seeded_states
from sshmr.worker.unpickling import randomness


class Digester(Pickler):
    """What it writes is never loaded."""

    is_for_digest = True

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self.digest.update), is_code=True)

    def persistent_id(self, thing: Any) -> object:
        if type(thing) is str:  # or it would matter which equal strings are one object
            return b"'" + thing.encode("utf-8", "surrogatepass")
        return None


class _Fingerprinter(Digester, CompletePickler):
    def __init__(self, digest_of: Callable[[Any], str] | None) -> None:
        super().__init__()
        self._digest_of = digest_of

    def persistent_id(self, thing: Any) -> object:
        if type(thing) in (set, frozenset):  # their order changes with the hash seed
            name_of = attrgetter("__name__")
            return type(thing), sorted(thing, key=lambda member: fingerprint(member, name_of))
        return super().persistent_id(thing)

    def reducer_override(self, thing: Any) -> Any:
        if self._digest_of and is_callers(thing):
            return str, (self._digest_of(thing),)
        count, reduced = len(self.generators), super().reducer_override(thing)
        return reduced if len(self.generators) == count else (str, ("a generator",))


def fingerprint(thing: object, digest_of: Callable[[Any], str] | None = None) -> str:
    """`digest_of` stands in for the caller's classes and functions, which many items may use."""
    return _digests(thing, None if digest_of else Reach([thing], is_job=False), digest_of)[1]


def job_fingerprints(thing: object) -> tuple[str, str]:
    """The digest without the states of random generators, and that with them."""
    if (reach := Reach([thing])).names & ARGV_READERS:
        thing = thing, sys.argv[1:]
    return _digests(thing, reach, None, *seeded_states(reach).items())


def _digests(
    thing: object, reach: Reach | None, digest_of: Callable[[Any], str] | None, *states: object
) -> tuple[str, str]:
    pickler = _Fingerprinter(digest_of)
    try:
        if reach:
            values = [*pickler.overlays(reach), *pickler.caches(reach, with_atoms=False)]
            pickler.dump((values, sorted(reach.specs)))
        pickler.dump_all(thing)
    except RecursionError:
        raise UsageError(
            "a function or an item is nested too deeply, or has a set that leads back to itself",
            next="give it a flatter form, such as a table of ids",
        ) from None
    except Exception:  # what cannot be pickled never reaches a task
        return "", ""
    stateless = pickler.digest.hexdigest()
    for generator in pickler.generators:
        pickler.dump((randomness.state_of(generator), getattr(generator, "__dict__", None)))
    for state in states:
        pickler.dump(state)
    return stateless, pickler.digest.hexdigest()
