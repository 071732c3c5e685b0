"""The `-D` properties: those that sshmr follows, those it refuses, and those it may ignore."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from sshmr.errors import UsageError
from sshmr.worker.spec import HadoopRules, KeyLayout, KeySpec

MAX_FIELDS = 1 << 20
PARTITIONER = "mapreduce.job.partitioner.class"
_COMPARATOR = "mapreduce.job.output.key.comparator.class"
_OUTPUT = "mapreduce.output.fileoutputformat"
_INPUT = "mapreduce.input.fileinputformat"
OLD_NAMES = {
    "mapreduce.job.name": "mapred.job.name",
    "mapreduce.job.maps": "mapred.map.tasks",
    "mapreduce.job.reduces": "mapred.reduce.tasks",
    PARTITIONER: "mapred.partitioner.class",
    _COMPARATOR: "mapred.output.key.comparator.class",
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

# Followed without more ado: a label, a separator for a key that is left out, and the default here.
_SATISFIED = (
    "mapreduce.job.name",
    "stream.map.input.field.separator",
    f"{_INPUT}.input.dir.recursive",
)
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

_POSITION = r"([0-9]{1,9})(?:\.([0-9]{1,9}))?([nr]*)"
_SPEC = re.compile(rf"-k{_POSITION}(?:,{_POSITION})?")
# Hadoop passes over anything else in silence, -rn included, and then sorts as nobody meant.
_GLOBAL_FLAGS = ("-n", "-r", "-nr")


class Properties:
    """Remembers what was asked for, so that the rest can be refused or reported."""

    def __init__(self, settings: Iterable[tuple[str, str]]) -> None:
        self._values: dict[str, str] = {}
        self._spellings: dict[str, str] = {}
        self._asked = set(_SATISFIED)
        for spelling, value in settings:
            self.set(_NEW_NAMES.get(spelling, spelling), value, spelling)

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
        """Returns a separator at which lines can be split."""
        text = self.text(name, "\t")
        if not text or "\n" in text or "\r" in text:
            raise UsageError(f"{self.spelling(name)} cannot be empty or hold a line end")
        return text

    def java_class(self, name: str, *supported: str) -> str:
        """Returns one of the supported classes, by default the last."""
        return known_class(self.text(name, supported[-1]), self.spelling(name), *supported)

    def key_specs(self, name: str) -> list[KeySpec]:
        return parse_key_specs(self.text(name), self.spelling(name))

    def ignored(self) -> Iterator[str]:
        """Yields Hadoop's properties that nothing asked for, and refuses one that would matter."""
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
        """Returns the variables in which tasks see every property, under both its names."""
        return {
            re.sub(r"[^A-Za-z0-9]", "_", spelling): value
            for name, value in self._values.items()
            for spelling in (name, OLD_NAMES.get(name, name))
        }


def hadoop_rules(
    properties: Properties, aggregate: bool, archives: list[str], lazy: bool
) -> HadoopRules:
    partition_on, sort_on = None, []
    partitioner = properties.java_class(PARTITIONER, "KeyFieldBasedPartitioner", "HashPartitioner")
    if partitioner == "KeyFieldBasedPartitioner":
        if fields := properties.number("num.key.fields.for.partition", 0, 0, MAX_FIELDS):
            partition_on = parse_key_specs(f"-k1,{fields}", "num.key.fields.for.partition")
        else:
            partition_on = properties.key_specs("mapreduce.partition.keypartitioner.options")
    comparator = properties.java_class(_COMPARATOR, "KeyFieldBasedComparator", "Text$Comparator")
    if comparator == "KeyFieldBasedComparator":
        sort_on = properties.key_specs("mapreduce.partition.keycomparator.options")
    if gzip := properties.switch(f"{_OUTPUT}.compress", False):
        properties.java_class(f"{_OUTPUT}.compress.codec", "GzipCodec")
    return {
        "maps": properties.number("mapreduce.job.maps", 2, 0) or 1,
        "least_split": properties.number("mapreduce.input.fileinputformat.split.minsize", 0, 0),
        "map_output": _layout(properties, "map"),
        "reduce_input_separator": properties.text("stream.reduce.input.field.separator", "\t"),
        "reduce_output": _layout(properties, "reduce"),
        "output_separator": properties.text("mapreduce.output.textoutputformat.separator", "\t"),
        "field_separator": properties.separator("mapreduce.map.output.key.field.separator"),
        "partition_on": partition_on,
        "sort_on": sort_on,
        "aggregate": aggregate,
        "archives": archives,
        "gzip": gzip,
        "lazy_output": lazy,
    }


def _layout(properties: Properties, side: str) -> KeyLayout:
    return {
        "separator": properties.separator(f"stream.{side}.output.field.separator"),
        "key_fields": properties.number(f"stream.num.{side}.output.key.fields", 1, 1, MAX_FIELDS),
    }


def known_class(name: str, source: str, *supported: str) -> str:
    """The short name of one of Hadoop's own classes. Users write it with or without its package."""
    package, _, short = name.strip().rpartition(".")
    if short not in supported or (package and not package.startswith("org.apache.hadoop.")):
        advice = f"{source} can be {' or '.join(supported)}"
        raise UsageError(f"the Java class {name} is not supported", next=advice)
    return short


def parse_key_specs(options: str, name: str) -> list[KeySpec]:
    """Reads the options of KeyFieldBasedPartitioner or KeyFieldBasedComparator."""
    words = re.sub(r"-k\s+", "-k", options.strip("\"' ")).split()
    shared = "".join(word for word in words if word in _GLOBAL_FLAGS)
    specs = [word for word in words if word not in _GLOBAL_FLAGS]
    return [_key_spec(spec, shared, name) for spec in specs or ["-k1"] * bool(words)]


def _key_spec(word: str, shared_flags: str, name: str) -> KeySpec:
    match = _SPEC.fullmatch(word)
    if not match or 0 in (int(match[group] or 1) for group in (1, 2, 4)):
        raise UsageError(
            f"{name} cannot take {word!r}",
            next="write -n, -r, -nr, or -kFIELD[.CHAR][nr][,FIELD[.CHAR][nr]], counting from 1",
        )
    flags = match[3] + (match[6] or "") or shared_flags
    return {
        "first": int(match[1]),
        "first_char": int(match[2] or 1),
        "last": int(match[4] or 0),
        "last_char": int(match[5] or 0),
        "numeric": "n" in flags,
        "reverse": "r" in flags,
    }
