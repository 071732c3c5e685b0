"""Where Hadoop's rules replace sshmr's."""

from __future__ import annotations

from typing import ContextManager, Mapping

from sshmr.worker.hadoop.command import HadoopOperator
from sshmr.worker.hadoop.globs import HadoopSearch
from sshmr.worker.hadoop.lines import rejoined
from sshmr.worker.hadoop.reduction import HadoopReduction
from sshmr.worker.hadoop.variables import task_variables
from sshmr.worker.jobapi import Part, Step
from sshmr.worker.operators.base import Operator, Reduction
from sshmr.worker.operators.records import Records, Text
from sshmr.worker.operators.rendering import as_text
from sshmr.worker.runtime.context import Context
from sshmr.worker.spec import HadoopRules
from sshmr.worker.task.framework import Framework


class HadoopFramework(Framework):
    search = HadoopSearch

    def __init__(self, context: Context, rules: HadoopRules) -> None:
        super().__init__(context)
        self._rules = rules
        self.compresses_parts = rules["gzip"]

    def prepare_host(self) -> None:
        if archives := self._rules["archives"]:
            from sshmr.worker.hadoop.archives import unpack_archives

            unpack_archives(self.context, archives)

    def around_task(self, variables: Mapping[str, object]) -> ContextManager[None]:
        return task_variables(self.context, variables)

    def operator(self, role: str, part: Part) -> Operator | None:
        return HadoopOperator(self.context, role, str(part)) if part else None

    def reduction(self, step: Step, of_pairs: bool, consumer: str) -> Reduction:
        combiner = self.operator("combiner", step.combiner)
        reducer = self.operator("reducer", step.reducer)
        return HadoopReduction(self.context, step, combiner, reducer, self._rules)

    def map_only_output(self, records: Records) -> Records:
        layout, separator = self._rules["map_output"], self._rules["output_separator"]
        return Text(rejoined(as_text(records), layout, separator))
