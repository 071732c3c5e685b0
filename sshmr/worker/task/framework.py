"""All that differs between sshmr's own jobs and those of `sshmr streaming`.

Each method imports what it needs, so that a task loads no operator that its job lacks.
"""

from __future__ import annotations

import os
import shutil
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ContextManager, Mapping

from sshmr.worker.errors import Refusal
from sshmr.worker.inputs.patterns import GrepSearch, Search
from sshmr.worker.jobapi import Part, Step
from sshmr.worker.runtime.context import Context
from sshmr.worker.spec import PICKLED_STEPS

if TYPE_CHECKING:
    from sshmr.worker.operators.base import Operator, Reduction
    from sshmr.worker.operators.records import Records


class Framework:
    """sshmr's own rules. `HadoopFramework` overrides them."""

    search: type[Search] = Search  # what a pattern of input files matches
    compresses_parts = False

    def __init__(self, context: Context) -> None:
        self.context = context
        if context.job["program"] == "grep":
            self.search = GrepSearch

    def prepare_host(self) -> None:
        """Runs once on each host, when the job's files have arrived."""

    def around_task(self, variables: Mapping[str, object]) -> ContextManager[None]:
        return nullcontext()

    def operator(self, role: str, part: Part) -> Operator | None:
        if isinstance(part, str):
            from sshmr.worker.operators.command import CommandOperator

            _harden_links(self.context.workspace.path("files"))
            return CommandOperator(self.context, role, part)
        from sshmr.worker.operators.function import FunctionOperator

        return part and FunctionOperator(self.context, role, part)

    def reduction(self, step: Step, of_pairs: bool, consumer: str) -> Reduction:
        """`consumer` is what reads the step's results: "python", "aggregate" or "text"."""
        combiner: Any = self.operator("combiner", step.combiner)
        reducer: Any = self.operator("reducer", step.reducer)
        has_command = any(part and not part.yields_pairs for part in (combiner, reducer))
        if of_pairs and has_command and reducer and reducer.yields_pairs:
            raise Refusal(
                "a command cannot combine for a Python reducer: the values would lose their types",
                next="write the combiner as a function",
            )
        of_text = has_command or not of_pairs
        key_fields = step.key_fields or (1 if of_text else None)
        if key_fields and (step.partition_fields or 0) > key_fields:
            raise Refusal(
                "--partition-fields is larger than --key-fields, which would scatter a key",
                next=f"add --key-fields {step.partition_fields}",
            )
        if step.aggregate:
            from sshmr.worker.operators.aggregates.reduction import AggregateReduction

            return AggregateReduction(self.context, step, of_text, consumer)
        from sshmr.worker.operators.pairs import PairReduction
        from sshmr.worker.operators.text import TextReduction

        return (TextReduction if of_text else PairReduction)(self.context, step, combiner, reducer)

    def map_only_output(self, records: Records) -> Records:
        return records


def _harden_links(files: str) -> None:
    """Makes the shipped files plain ones, since `grep -r` and `find` pass over symbolic links."""
    for name in filter(os.path.islink, os.listdir(files)):
        os.unlink(name)
        if os.path.isdir(source := os.path.join(files, name)):
            shutil.copytree(source, name, copy_function=_link_or_copy)
        elif name != PICKLED_STEPS:
            _link_or_copy(source, name)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copy(source, target)


def framework_of(context: Context) -> Framework:
    if rules := context.job["hadoop"]:
        from sshmr.worker.hadoop.framework import HadoopFramework

        return HadoopFramework(context, rules)
    return Framework(context)
