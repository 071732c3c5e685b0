"""The `-D` properties: those that sshmr follows, those it refuses, and those it may ignore."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from sshmr.errors import UsageError

_OUTPUT = "mapreduce.output.fileoutputformat"
_INPUT = "mapreduce.input.fileinputformat"
OLD_NAMES = {
    "mapreduce.job.name": "mapred.job.name",
    "mapreduce.job.maps": "mapred.map.tasks",
    "mapreduce.job.reduces": "mapred.reduce.tasks",
    "mapreduce.job.partitioner.class": "mapred.partitioner.class",
    "mapreduce.job.output.key.comparator.class": "mapred.output.key.comparator.class",
    "mapreduce.map.output.key.field.separator": "map.output.key.field.separator",
    "mapreduce.partition.keypartitioner.options": "mapred.text.key.partitioner.options",
    "mapreduce.partition.keycomparator.options": "mapred.text.key.comparator.options",
    "mapreduce.output.textoutputformat.separator": "mapred.textoutputformat.separator",
    "mapreduce.map.maxattempts": "mapred.map.max.attempts",
    "mapreduce.reduce.maxattempts": "mapred.reduce.max.attempts",
    "mapreduce.task.timeout": "mapred.task.timeout",
    f"{_OUTPUT}.compress": "mapred.output.compress",
    f"{_OUTPUT}.compress.codec": "mapred.output.compression.codec",
    f"{_INPUT}.split.minsize": "mapred.min.split.size",
    f"{_INPUT}.input.dir.recursive": "mapred.input.dir.recursive",
}
_NEW_NAMES = {old: new for new, old in OLD_NAMES.items()}

_HADOOPS_OWN = re.compile(r"(mapred(uce)?|stream|yarn|hadoop|dfs|fs|io|ipc|tez|num\.key)\.")
# What changes a result, as patterns, with the values (in lower case) that change nothing.
_DECISIVE: dict[str, tuple[str, ...]] = {
    "stream.map.input.ignoreKey": ("true",),
    "stream.stderr.reporter.prefix": ("reporter:",),
    "stream.*put": ("text",),
    "stream.*processor": (),
    "stream.addenvironment": (),
    "stream.recordreader.*": (),
    "mapre*.class": (),
    "stream.*.class": (),
    "*.groupfn.class": (),
    "*textinputformat.record.delimiter": (),
    "*linerecordreader.*maxlength": ("2147483647",),
    "mapre*.failures.*percent": ("0",),
    "mapre*.skip.max*": ("0",),
    "mapred.skip.*.max.skip.*": ("0",),
    "mapre*.env": (),
    "mapre*.env.*": (),
    "mapre*.cache.files": (),
    "mapre*.cache.archives": (),
    "tmpfiles": (),
    "tmparchives": (),
    "mapred.input.dir": (),
    f"{_INPUT}.inputdir": (),
    f"{_INPUT}.input.dir.nonrecursive.ignore.subdirs": ("false",),
    "mapreduce.fileoutputcommitter.marksuccessfuljobs": ("true",),
    "aggregate.max.num.unique.values": (),
    "fs.defaultFS": ("file:///", "local"),
    "fs.default.name": ("file:///", "local"),
}


class Properties:
    """Remembers what was asked for, so that the rest can be refused or reported."""

    def __init__(self, settings: Iterable[tuple[str, str]]) -> None:
        self._values: dict[str, str] = {}
        self._spellings: dict[str, str] = {}
        self._asked: set[str] = set()
        for spelling, value in settings:
            name = _NEW_NAMES.get(spelling, spelling)
            self._values[name], self._spellings[name] = value, spelling

    def set(self, name: str, value: str, flag: str) -> None:
        self._values[name], self._spellings[name] = value, flag

    def spelling(self, name: str) -> str:
        return self._spellings.get(name, name)

    def text(self, name: str, default: str = "") -> str:
        self._asked.add(name)
        return self._values.get(name, default)

    def number(self, name: str, default: int, least: int, most: int = 2**63 - 1) -> int:
        text = self.text(name, str(default)).strip()
        if not (re.fullmatch(r"\+?[0-9]{1,30}", text) and least <= int(text) <= most):
            limit = f"from {least} to {most:,}" if most < 2**31 else f"of at least {least}"
            raise UsageError(f"{self.spelling(name)} takes a whole number {limit}, not {text!r}")
        return int(text)

    def switch(self, name: str, default: bool) -> bool:
        text = self.text(name, str(default)).strip().lower()
        if text not in ("true", "false"):
            raise UsageError(f"{self.spelling(name)} is true or false, not {text!r}")
        return text == "true"

    def separator(self, name: str) -> str:
        """One at which lines are split."""
        text = self.text(name, "\t")
        if not text or "\n" in text or "\r" in text:
            raise UsageError(f"{self.spelling(name)} cannot be empty or hold a line end")
        return text

    def ignored(self) -> Iterator[str]:
        """Those of Hadoop's that nothing asked for. It raises at one that would matter."""
        for name, value in self._values.items():
            if name in self._asked:
                continue
            for pattern, harmless in _DECISIVE.items():
                if fnmatchcase(name, pattern) and value.strip().lower() not in harmless:
                    raise UsageError(
                        f"the property {self.spelling(name)} is not supported",
                        value=value,
                        next="it would change the result; leave it out if the job can do without",
                    )
            if _HADOOPS_OWN.match(name):
                yield self.spelling(name)

    def variables(self) -> dict[str, str]:
        """Tasks see every property, under both its names."""
        return {
            re.sub(r"[^A-Za-z0-9]", "_", spelling): value
            for name, value in self._values.items()
            for spelling in (name, OLD_NAMES.get(name, name))
        }
