"""`read_log` and `read_container_log`: the maps find each record's time, and put it in front."""

from collections.abc import Collection, Sequence

from sshmr.query.tables.base import Parse
from sshmr.query.tables.logs.fields import FieldsTable
from sshmr.query.tables.typed import unescaped
from sshmr.worker.inputs import InputFile, InputFormat

_TYPES = {"time": "TIMESTAMPTZ"}


class LogTable(FieldsTable):
    kind, types = "log", _TYPES
    names: Sequence[str] = ("time", "message")

    def input_format(self) -> InputFormat:
        return {**super().input_format(), "by_time": True}

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        parse.add(record=_after_space("line"))
        time = "make_timestamptz(TRY_CAST(split_part(line, ' ', 1) AS BIGINT))"
        return {"time": time, "message": unescaped("record")}


class ContainerLogTable(LogTable):
    kind, names = "container", ("time", "stream", "message")

    def can_cut(self, file: InputFile) -> bool:
        return False  # the parts of one message may lie far apart

    def fields(self, parse: Parse, used: Collection[str]) -> dict[str, str]:
        fields = super().fields(parse, used)
        parse.add(part=_after_space("record"))
        return {**fields, "stream": "split_part(record, ' ', 1)", "message": unescaped("part")}


def _after_space(text: str) -> str:
    return f"{text}[strpos({text}, ' ') + 1 :]"
