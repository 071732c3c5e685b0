"""Tells whether the caller has seeded `random` or `numpy.random`, whose state then travels.

The state of a generator that nobody has seeded must not, or no checkpoint would answer twice.
"""

import dis
import linecache
import random
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sshmr.errors import UsageError
from sshmr.job.pickling.modules import is_own, mentions
from sshmr.job.pickling.reach import CACHED_FUNCTION, Reach
from sshmr.worker.unpickling import randomness

_DRAWS = {"random", "default_rng", "rvs", "sample", "rand", "randn", "uuid4", "urandom", "secrets"}
_SEEDS = {"seed", "default_rng", "RandomState", "Random", "Generator"}


def seeded_states(reach: Reach) -> dict[str, bytes]:
    """The states of the seeded ones, by their modules."""
    return {
        module: randomness.state_of(generator)
        for module, generator in randomness.global_generators().items()
        # numpy's loses the record of its entropy when it is seeded.
        if (_seeds_random(reach) if module == "random" else not generator._bit_generator._seed_seq)
    }


def draws(reach: Reach) -> bool:
    """Whether the code may draw random numbers."""
    generators = randomness.global_generators().values()
    return bool(reach.names & _DRAWS) or any(id(one) in reach.seen for one in generators)


def check_lazy_data(reach: Reach, seeded: Mapping[str, bytes]) -> None:
    """Refuses data that each slot would build from the random numbers of its first item."""
    unseeded = [one for name, one in randomness.global_generators().items() if name not in seeded]
    for function, steps in _lazy_parts(reach):
        names = {step.argval for step in steps if type(step.argval) is str}
        codes = (step.argval for step in steps if type(step.argval) is CodeType)
        names = names.union(*(mentions(code).names for code in codes))
        used = [function.__globals__.get(name) for name in names]
        used += [vars(one).get(name) for one in used if type(one) is ModuleType for name in names]
        inner = Reach([*used, function.__closure__], is_job=False)
        sources = filter(None, map(randomness.source_of_randomness, inner.seen.values()))
        names |= inner.names
        is_drawn = (seeded and names & {"random", "rvs"}) or any(s not in unseeded for s in sources)
        if is_drawn and _SEEDS.isdisjoint([*names, *function.__code__.co_names]):
            raise UsageError(
                f"{function.__name__} keeps random data from its first use, "
                "which would differ from slot to slot",
                next="call it once before the job, or seed a generator of its own inside it",
            )


def _lazy_parts(reach: Reach) -> Iterator[tuple[Any, list[dis.Instruction]]]:
    """A function whose cache is empty, or the steps from testing an empty value to setting it."""
    own = (o for o in reach.seen.values() if is_own(sys.modules.get(type(o).__module__)))
    holders = [getattr(o, "__dict__", {}) for o in (*own, *reach.attributes)]
    for one in reach.seen.values():
        is_cold = type(one) is CACHED_FUNCTION and not one.cache_info().currsize
        function = one.__wrapped__ if is_cold else one
        if type(function) is not FunctionType or not is_own(sys.modules.get(one.__module__)):
            continue
        steps = list(dis.get_instructions(function))
        if is_cold:
            yield function, steps
        for start, step in enumerate(steps):
            is_test = any("JUMP_" in after.opname for after in steps[start + 1 : start + 4])
            if not is_test or step.opname not in ("LOAD_GLOBAL", "LOAD_ATTR"):
                continue
            places = holders if step.opname == "LOAD_ATTR" else [function.__globals__]
            values = [names[step.argval] for names in places if step.argval in names]
            if values and all(v is None or (type(v) is dict and not v) for v in values):
                is_table = values[0] is not None
                store = "STORE_SUBSCR" if is_table else step.opname.replace("LOAD", "STORE")
                for end, last in enumerate(steps[start:], start):
                    if last.opname == store and last.argval in (None, step.argval):
                        yield function, steps[start:end]
                        break


def _seeds_random(reach: Reach) -> bool:
    """Looks at top levels, notebook cells, running functions and helpers such as `set_seed`."""
    texts = ["".join(linecache.getlines(spec.origin or "")) for spec in reach.specs.values()]
    cells = vars(sys.modules["__main__"]).get("_ih", ())
    if re.search(r"^(\S.*; *)?random\.seed\(\w", "\n".join([*texts, *cells]), re.MULTILINE):
        return True
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = (f for f in frames if is_own(sys.modules.get(f.f_globals.get("__name__", ""))))
    return any(_calls_seed(frame.f_code, frame.f_globals) for frame in own)


def _calls_seed(code: CodeType, names: Mapping[str, Any], is_helper: bool = False) -> bool:
    is_likely = any("seed" in name for name in code.co_names)
    for step, after in pairwise(dis.get_instructions(code) if is_likely else ()):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            value: Any = names.get(step.argval)
            if value is random.seed or (value is random and after.argval == "seed"):
                return True
            may_seed = type(value) is FunctionType and "seed" in step.argval and not is_helper
            if may_seed and _calls_seed(value.__code__, value.__globals__, True):
                return True
    return False
