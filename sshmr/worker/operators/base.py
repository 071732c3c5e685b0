"""What a job's steps are made of.

An operator is a mapper, combiner or reducer of the user's: a function or a command. A reduction is
all that a step does around its shuffle. Before it, records become lines that sort and partition by
key. After it, the merged lines become the step's results.
"""

from __future__ import annotations

import random
from collections import Counter
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from sshmr.worker.jobapi import Step
from sshmr.worker.operators.records import Records, Text, decode, leading_fields
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.partitioning import Partitioner
from sshmr.worker.shuffle.runs import LineBatch
from sshmr.worker.shuffle.sorting import Spill

if TYPE_CHECKING:
    from sshmr.worker.task.task_input import TaskInput

SAMPLED_PER_BATCH = 32
HEAVY_KEYS_KEPT = 200
SHOWN_KEY_LENGTH = 200


class Operator:
    yields_pairs: bool
    code: object = None  # a function's code object, by which a traceback is traced to its role

    def __init__(self, context: Context, role: str) -> None:
        self.context = context
        self.role = role  # "mapper", "combiner" or "reducer"

    def map_input(self, task_input: TaskInput) -> Records:
        """As the first mapper of a job."""
        raise NotImplementedError

    def map(self, records: Records) -> Records:
        raise NotImplementedError

    def reduce_text(self, text: Text) -> Records:
        """Reduces sorted lines."""
        raise NotImplementedError


class Reduction:
    yields_pairs: bool
    verbatim = False  # it is given fields of text lines, and gives them on without a function
    combiner: Operator | None = None
    reducer: Operator | None = None

    def __init__(self, context: Context, step: Step) -> None:
        self.context = context
        self.step = step
        self._random = random.Random(0)

    def write(self, records: Records, spill: Spill, budget: float) -> None:
        """Runs at the end of each task before the shuffle, within `budget` bytes."""
        raise NotImplementedError

    def read(self, batches: Iterator[LineBatch]) -> Records:
        """Runs at the start of each task after the shuffle."""
        raise NotImplementedError

    def preview(self, batches: Iterator[LineBatch]) -> Iterator[tuple[Any, Iterator[Any]]] | None:
        """For `--sample`: each key with its values, as `read` would meet them."""
        return None

    def partition_key(self) -> Callable[[bytes], bytes] | None:
        """What lines that must meet have in common. None is their first field."""
        return None

    def boundary(self, line: bytes) -> bytes:
        """A cut before this line that separates no lines that must meet."""
        return (self.partition_key() or leading_fields(1))(line) + b"\t"

    def partitioner(self, partitions: int, boundaries: Sequence[bytes] | None) -> Partitioner:
        return Partitioner(partitions, self.partition_key(), boundaries)

    def note_emitted(self, items: Sequence[Any], name_of: Callable[[Any], str]) -> None:
        """Counts the records, and estimates from a few of them which keys are commonest."""
        context = self.context
        context.steps += 1
        context.emitted += len(items)
        few = len(items) <= 2 * SAMPLED_PER_BATCH
        sample = items if few else self._random.choices(items, k=SAMPLED_PER_BATCH)
        for name, times in Counter(map(name_of, sample)).items():
            context.heavy[name] += times * len(items) // len(sample)
        if len(context.heavy) > 2 * HEAVY_KEYS_KEPT:
            context.heavy = Counter(dict(context.heavy.most_common(HEAVY_KEYS_KEPT)))


def text_key_name(key: bytes) -> str:
    return decode(key[: 4 * SHOWN_KEY_LENGTH])[:SHOWN_KEY_LENGTH]


def pair_key_name(key: Any) -> str:
    return (key if isinstance(key, str) else repr(key))[:SHOWN_KEY_LENGTH]
