"""From Hadoop's flags and properties to a job."""

from __future__ import annotations

import os
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.job.options import Job, current_folder, make_job
from sshmr.streaming.arguments import Arguments
from sshmr.streaming.keyspecs import parse_key_specs
from sshmr.streaming.paths import input_patterns, named_files, plain_path
from sshmr.streaming.programs import command, known_class
from sshmr.streaming.properties import Properties
from sshmr.worker.spec import HadoopRules, KeyLayout, KeySpec
from sshmr.worker.task.jobfile import MAX_REDUCERS

DEFAULT_ATTEMPTS = 4
MAX_FIELDS = 1 << 20
_REDUCERS = "mapreduce.job.reduces"
_PARTITIONER = "mapreduce.job.partitioner.class"
_IDLE_FLAGS = ("libjars", "jt", "mapdebug", "reducedebug")
# Followed without more ado: a label, a separator for a key that is left out, and the default here.
_SATISFIED = (
    "mapreduce.job.name",
    "stream.map.input.field.separator",
    "mapreduce.input.fileinputformat.input.dir.recursive",
)


class OutputExists(UsageError):
    """Hadoop has an exit status for this."""


class Translation(NamedTuple):
    job: Job
    ignored: list[str]  # flags and properties


def translate(arguments: Arguments) -> Translation:
    _check_flags(arguments)
    current_folder()  # relative paths need one
    properties = _properties(arguments)
    reducers = properties.number(_REDUCERS, 1, 0, MAX_REDUCERS)
    files, archives = _shipped(arguments)
    aggregate = arguments.one("reducer") == "aggregate"
    # With no reducers, Hadoop runs nothing but the mapper. The aggregator is its own combiner.
    roles = ("mapper", "combiner", "reducer") if reducers and not aggregate else ("mapper",)
    fails_on_status = properties.switch("stream.non.zero.exit.is.failure", True)
    job = make_job(
        **{role: command(role, arguments.one(role), files) for role in roles},
        reducers=reducers,
        input=input_patterns(arguments.all("input")),
        shared_input=input_patterns(arguments.all("shared-input")),
        upload=arguments.all("upload"),
        output=plain_path(arguments.one("output") or ""),
        named_files=files,
        env={**properties.variables(), **dict(arguments.settings("cmdenv"))},
        ok_exit=() if fails_on_status else tuple(range(1, 256)),
        retries=_attempts(properties) - 1,
        task_timeout=properties.number("mapreduce.task.timeout", 600_000, 0) / 1000,
        hadoop=_rules(properties, aggregate, archives, "lazyOutput" in arguments),
    )
    idle = [*_IDLE_FLAGS, *(["combiner"] * ("combiner" not in roles))]
    if not reducers and arguments.one("reducer") != "NONE":
        idle.append("reducer")
    ignored = [*(f"-{flag}" for flag in idle if flag in arguments), *properties.ignored()]
    try:
        job.check_output_is_free()
    except UsageError as error:
        raise OutputExists(error.message, **error.details) from None
    return Translation(job, ignored)


def _check_flags(arguments: Arguments) -> None:
    if not any(flag in arguments for flag in ("input", "shared-input", "upload")):
        raise UsageError("-input is missing", next="see sshmr streaming -help")
    if "output" not in arguments:
        raise UsageError("-output is missing", next="name a new folder with -output")
    for flag, only in (("inputformat", "TextInputFormat"), ("outputformat", "TextOutputFormat")):
        known_class(arguments.one(flag) or only, f"-{flag}", only)
    for flag, harmless in (("io", ("text",)), ("fs", ("local", "file:///"))):
        if (value := arguments.one(flag)) and value not in harmless:
            raise UsageError(f"-{flag} {value} is not supported", next=f"use -{flag} {harmless[0]}")


def _properties(arguments: Arguments) -> Properties:
    """A flag overrides the property that it stands for."""
    properties = Properties([(_REDUCERS, "1"), *arguments.settings("D")])
    for flag, name in (("numReduceTasks", _REDUCERS), ("partitioner", _PARTITIONER)):
        if (value := arguments.one(flag)) is not None:
            properties.set(name, value, f"-{flag}")
    if arguments.one("reducer") == "NONE":
        properties.set(_REDUCERS, "0", "-reducer")
    for name in _SATISFIED:
        properties.text(name)
    return properties


def _shipped(arguments: Arguments) -> tuple[dict[str, str], list[str]]:
    """Every file's path by its name, and the names of the archives among them."""
    archives = named_files(arguments.all("archives"))
    if folders := [path for _, path in archives if os.path.isdir(path)]:
        raise UsageError(f"{folders[0]} is a folder, not an archive", next="ship it with -files")
    files: dict[str, str] = {}
    for name, path in [*named_files([*arguments.all("file"), *arguments.all("files")]), *archives]:
        if files.setdefault(name, path) != path:
            raise UsageError(f"two shipped files are named {name}", next="rename one: PATH#NAME")
    return files, list(dict(archives))


def _attempts(properties: Properties) -> int:
    """sshmr has one limit for both kinds of task."""
    names = ("mapreduce.map.maxattempts", "mapreduce.reduce.maxattempts")
    given = (properties.number(name, 1, 1) for name in names if properties.text(name))
    return max(given, default=DEFAULT_ATTEMPTS)


def _rules(properties: Properties, aggregate: bool, archives: list[str], lazy: bool) -> HadoopRules:
    return {
        "maps": properties.number("mapreduce.job.maps", 2, 0) or 1,
        "least_split": properties.number("mapreduce.input.fileinputformat.split.minsize", 0, 0),
        "map_output": _layout(properties, "map"),
        "reduce_input_separator": properties.text("stream.reduce.input.field.separator", "\t"),
        "reduce_output": _layout(properties, "reduce"),
        "output_separator": properties.text("mapreduce.output.textoutputformat.separator", "\t"),
        "field_separator": properties.separator("mapreduce.map.output.key.field.separator"),
        "partition_on": _partition_specs(properties),
        "sort_on": _sort_specs(properties),
        "aggregate": aggregate,
        "archives": archives,
        "gzip": _is_gzipped(properties),
        "lazy_output": lazy,
    }


def _layout(properties: Properties, side: str) -> KeyLayout:
    return {
        "separator": properties.separator(f"stream.{side}.output.field.separator"),
        "key_fields": properties.number(f"stream.num.{side}.output.key.fields", 1, 1, MAX_FIELDS),
    }


def _chooses(properties: Properties, name: str, wanted: str, default: str) -> bool:
    chosen = properties.text(name, default)
    return known_class(chosen, properties.spelling(name), wanted, default) == wanted


def _key_specs(properties: Properties, name: str) -> list[KeySpec]:
    return parse_key_specs(properties.text(name), properties.spelling(name))


def _partition_specs(properties: Properties) -> list[KeySpec] | None:
    if not _chooses(properties, _PARTITIONER, "KeyFieldBasedPartitioner", "HashPartitioner"):
        return None
    if fields := properties.number("num.key.fields.for.partition", 0, 0, MAX_FIELDS):
        return parse_key_specs(f"-k1,{fields}", "num.key.fields.for.partition")
    return _key_specs(properties, "mapreduce.partition.keypartitioner.options")


def _sort_specs(properties: Properties) -> list[KeySpec]:
    name = "mapreduce.job.output.key.comparator.class"
    if not _chooses(properties, name, "KeyFieldBasedComparator", "Text$Comparator"):
        return []
    return _key_specs(properties, "mapreduce.partition.keycomparator.options")


def _is_gzipped(properties: Properties) -> bool:
    name = "mapreduce.output.fileoutputformat.compress"
    if compressed := properties.switch(name, False):
        codec = f"{name}.codec"
        known_class(properties.text(codec, "GzipCodec"), properties.spelling(codec), "GzipCodec")
    return compressed
