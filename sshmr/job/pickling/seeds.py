"""Tells whether the caller has seeded `random` or `numpy.random`, whose state then travels.

The state of a generator that nobody has seeded must not, or no checkpoint would answer twice.
"""

from __future__ import annotations

import dis
import linecache
import random
import re
import sys
import traceback
from collections.abc import Mapping
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from sshmr.job.pickling.modules import is_own
from sshmr.job.pickling.reach import Reach
from sshmr.worker.unpickling import randomness


def seeded_states(reach: Reach) -> dict[str, bytes]:
    """The states of the seeded ones, by their modules."""
    return {
        module: randomness.state_of(generator)
        for module, generator in randomness.global_generators().items()
        # numpy's loses the record of its entropy when it is seeded.
        if (_seeds_random(reach) if module == "random" else not generator._bit_generator._seed_seq)
    }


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
