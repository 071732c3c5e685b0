"""What to run: the options of `sshmr run`, checked, in a form that a job's record can hold."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sshmr.errors import UsageError
from sshmr.worker.errors import Refusal
from sshmr.worker.inputs import InputFormat
from sshmr.worker.inputs.text import codec_name
from sshmr.worker.jobapi import Step
from sshmr.worker.spec import HadoopRules, JobSpec

Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0)]
Format = Literal["lines", "raw", "csv", "jsonl", "whole"]

MIN_MEMORY = 16 << 20
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", re.IGNORECASE)


class Job(Struct, frozen=True, forbid_unknown_fields=True):
    script: str | None = None  # a job file, or the library's pickled steps
    mapper: str | None = None
    combiner: str | None = None
    reducer: str | None = None
    reducers: int | None = None
    aggregate: str | None = None
    key_fields: Positive | None = None
    partition_fields: Positive | None = None
    total_order: bool | None = None
    top: Annotated[int, Meta(ge=1, le=1 << 60)] | None = None

    input: tuple[str, ...] = ()
    shared_input: tuple[str, ...] = ()
    upload: tuple[str, ...] = ()
    format: Format = "lines"
    encoding: str | None = None
    delimiter: str | None = None
    in_memory: bool = False
    directory: str = "."  # the base of relative paths on this machine

    output: str | None = None
    output_format: Literal["tsv", "jsonl", "pairs"] = "tsv"
    keep_remote: bool = False

    file: tuple[str, ...] = ()
    named_files: dict[str, str] = {}  # paths, by the names that tasks see
    env: dict[str, str] = {}
    ok_exit: tuple[Annotated[int, Meta(ge=0, le=255)], ...] = ()
    python_path: tuple[str, ...] = ()  # for a worker on this machine
    python_version: tuple[int, int] | None = None  # which pickled functions need

    slots: Annotated[int, Meta(ge=1, le=4096)] | None = None
    memory: int = 256 << 20
    retries: Annotated[int, Meta(ge=0)] = 2
    task_timeout: Seconds = 600
    host_timeout: Seconds = 120
    allow_partial: bool = False
    speculate: bool = False
    incremental: bool = False
    ignore_names: bool = False

    hadoop: HadoopRules | None = None

    @property
    def input_format(self) -> InputFormat:
        return {"name": self.format, "encoding": self.encoding, "delimiter": self.delimiter}

    def spec(self, job_id: str, code: str, local: bool) -> JobSpec:
        """`code` is a digest of the job's files and the worker's."""
        spec: JobSpec = {
            "id": job_id,
            "script": os.path.basename(self.script) if self.script else None,
            "options": {name: getattr(self, name) for name in Step._fields},
            "top": self.top,
            "input_format": self.input_format,
            "in_memory": self.in_memory,
            "ignore_names": self.ignore_names,
            "output_format": self.output_format,
            "merge_parts": self.output is None,
            "env": self.env,
            "ok_exit": list(self.ok_exit),
            "memory": self.memory,
            "cache_key": None,
            "python_path": list(self.python_path) if local else [],
            "hadoop": self.hadoop,
        }
        if self.incremental:
            decisive = json.dumps(
                [code, {**spec, "id": None, "memory": None, "merge_parts": None}], sort_keys=True
            )
            spec["cache_key"] = hashlib.sha256(decisive.encode()).hexdigest()
        return spec


def make_job(**options: Any) -> Job:
    """Takes the options as users give them, with None for those left out."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in ("input", "shared_input", "upload", "file"):
        given[name] = path_list(name, given.get(name))
    given["directory"] = current_folder()
    given["file"] = list(map(_absolute, given["file"]))
    if given.get("output") == "-":
        del given["output"]
    for name in given.keys() & {"script", "output"}:
        given[name] = _absolute(_path(name, given[name]))
    if isinstance(given.get("memory"), str):
        given["memory"] = _parse_size(given["memory"])
    if given.get("delimiter") in ("\\t", "tab"):
        given["delimiter"] = "\t"
    try:
        job = msgspec.convert(given, Job)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad option: {error}".replace("`$.", "`")) from None
    _check(job)
    return job


def path_list(option: str, paths: Any) -> list[str]:
    """From no path, one, or several."""
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    return [_path(option, path) for path in (paths if several else [paths] * (paths is not None))]


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current folder has been removed", next="cd to another") from None


def _path(option: str, path: Any) -> str:
    label = "the job file" if option == "script" else "--" + option.replace("_", "-")
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"{label} must be a path, not {type(path).__name__}",
            next="sshmr.map_reduce takes data that is in memory",
        )
    if path == "":  # which would stand for the current folder
        raise UsageError(f"{label} is empty", next="look for an unset variable")
    return os.fsdecode(path)


def _absolute(path: str) -> str:
    """No shell has expanded the ~ in output="~/out", nor in --output=~/out."""
    return os.path.abspath(os.path.expanduser(path))


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text!r} is not a size", next="write --memory 512M or --memory 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " "))


def _check(job: Job) -> None:
    if job.memory < MIN_MEMORY:
        raise UsageError("--memory must be at least 16M", next="give a unit, as in 256M")
    if "-" in job.input + job.shared_input:
        raise UsageError("- is no file of a host's", next="for stdin, use --upload -")
    if job.keep_remote and not job.output:
        raise UsageError("--keep-remote needs -o", next="name a folder for the manifest with -o")
    if job.delimiter is not None and (job.format != "csv" or len(job.delimiter) != 1):
        raise UsageError("--delimiter is one character, and goes with --format csv")
    if job.encoding is not None and job.format == "raw":
        raise UsageError("--format raw leaves the bytes untouched", next="leave out --encoding")
    try:
        codec_name(job.encoding)
    except Refusal as error:
        raise UsageError(error.message, **error.details) from None
    for name, value in job.env.items():
        if not name or "=" in name or "\0" in name + value:
            raise UsageError(f"{name!r} cannot be set in the environment")
