"""What to run: the options of `sshmr run`, checked, in a form that a job's record can hold."""

import functools
import hashlib
import json
import os
from typing import Annotated, Any, Literal, cast, get_type_hints

import msgspec

from sshmr.errors import OutputExists, UsageError, failures_as
from sshmr.inventory import Cluster, Host
from sshmr.job import flags
from sshmr.job.flags import INPUT, KEYS, LIMITS, NEEDS, OUTPUT, WORK, Flag
from sshmr.job.packages.requirements import wanted_packages
from sshmr.worker.inputs import FORMATS, InputFormat, format_for
from sshmr.worker.jobapi import AGGREGATES, Step
from sshmr.worker.spec import HadoopRules, JobSpec

MIN_MEMORY = 16 << 20
_FORMATS, _AGGREGATES = ", ".join(FORMATS), ", ".join(AGGREGATES)
_THREADED = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "NUMBA", "RAYON")
_THREAD_COUNTS = [f"{library}_NUM_THREADS" for library in _THREADED]
_THREAD_COUNTS += "VECLIB_MAXIMUM_THREADS", "POLARS_MAX_THREADS", "LOKY_MAX_CPU_COUNT"

# The kinds of value that options take.
Strings = tuple[str, ...]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Count = Annotated[Natural | None, Flag("N")]
Positive = Annotated[Annotated[int, msgspec.Meta(ge=1)] | None, Flag("N")]
Slots = Annotated[Annotated[int, msgspec.Meta(ge=1, le=4096)] | None, Flag("N")]
Top = Annotated[Annotated[int, msgspec.Meta(ge=1, le=1 << 60)] | None, Flag("N")]
Seconds = Annotated[float, msgspec.Meta(ge=0), Flag("S")]
When = Annotated[float | None, Flag("WHEN", flags.moment)]
Globs = Annotated[Strings, Flag("GLOB", flags.each(flags.path))]
Shell = Annotated[str | None, Flag("CMD")]
Commands = Annotated[Strings, Flag("CMD", flags.commands)]
Folders = Annotated[Strings, Flag("DIR", flags.each(flags.absolute_path))]
Folder = Annotated[str | None, Flag("DIR", flags.output_folder)]
Paths = Annotated[Strings, Flag("PATH", flags.each(flags.absolute_path))]
Requirements = Annotated[Strings, Flag("PACKAGE", flags.several)]
Format = Annotated[str, Flag("NAME", choices=tuple(FORMATS))]
Aggregate = Annotated[str | None, Flag("NAME", choices=tuple(AGGREGATES))]
Name = Annotated[str | None, Flag("NAME")]
Char = Annotated[str | None, Flag("CHAR", flags.delimiter)]
Variables = Annotated[dict[str, str], Flag("NAME=VALUE", flags.variables)]
Statuses = Annotated[tuple[int, ...], Flag("CODES", flags.statuses)]
Memory = Annotated[int, Flag("SIZE", flags.size)]
Size = Annotated[Natural | None, Flag("SIZE", flags.size)]


class Job(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    input: Annotated[Globs, INPUT, "Each host's own files. Repeatable.", "-i"] = ()
    shared_input: Annotated[Globs, INPUT, "Files that several hosts see. Each is read once."] = ()
    upload: Annotated[Globs, INPUT, "Files on this machine, or - for stdin."] = ()
    source: Annotated[Commands, INPUT, "What a command prints on each host. Repeatable."] = ()
    earlier: Annotated[Folders, INPUT, "An earlier job's parts, wherever they are.", "--from"] = ()
    split: Annotated[bool, INPUT, "The mapper treats each line alone, so files may be cut."] = False
    split_lines: Annotated[Positive, INPUT, "N lines to a task, where each is much work."] = None
    format: Annotated[Format, INPUT, f"What a record is: {_FORMATS}. Default: lines."] = "lines"
    encoding: Annotated[Name, INPUT, "The input's encoding. Default: UTF-8."] = None
    delimiter: Annotated[Char, INPUT, "A CSV's separator, where it cannot be told."] = None
    header_line: Annotated[Count, INPUT, "The line of a CSV's header, or 0 if it has none."] = None
    record_start: Annotated[
        str | None, Flag("REGEX"), INPUT, "A record runs from a line that matches to the next."
    ] = None
    skip_bad: Annotated[bool, INPUT, "Skips and counts records that cannot be parsed."] = False
    modified_since: Annotated[When, INPUT, "Only files changed since 2h, 3d or an ISO date."] = None
    since: Annotated[When, INPUT, "Only records from this time on, such as 15m."] = None
    until: Annotated[When, INPUT, "Only records from before this time."] = None
    incremental: Annotated[bool, INPUT, "Maps only files that are new or have changed."] = False
    ignore_names: Annotated[
        bool,
        INPUT,
        "Withholds file names, so --incremental survives rotation and --split joins files.",
    ] = False

    mapper: Annotated[Shell, WORK, "A shell command that prints key<TAB>value lines."] = None
    combiner: Annotated[Shell, WORK, "Reduces a map's output before the shuffle."] = None
    reducer: Annotated[Shell, WORK, "A shell command that reads lines sorted by key."] = None
    aggregate: Annotated[Aggregate, WORK, f"A built-in combiner and reducer: {_AGGREGATES}."] = None
    top: Annotated[Top, WORK, "Only the N results with the largest values."] = None
    file: Annotated[Paths, WORK, "Ships a file or folder to each task."] = ()
    packages: Annotated[
        Requirements,
        WORK,
        "Sends a package, such as numpy or 'pillow>=11', to every host. Repeatable.",
        "--with",
    ] = ()
    env: Annotated[Variables, WORK, "Sets a variable for each task."] = {}
    ok_exit: Annotated[Statuses, WORK, "Exit statuses that count as success."] = ()

    reducers: Annotated[Count, KEYS, "Exactly N partitions and parts; 0 is map-only.", "-n"] = None
    key_fields: Annotated[Positive, KEYS, "The key is the first N fields. Default: 1."] = None
    partition_fields: Annotated[Positive, KEYS, "Partitions on the key's first N fields."] = None
    total_order: Annotated[bool | None, KEYS, "The parts join in sorted order."] = None

    output: Annotated[Folder, OUTPUT, "A new folder for the parts. Default: stdout.", "-o"] = None
    # The flag's choices are those of `run`. The rest are a query's, or a front end's own.
    output_format: Annotated[
        Literal["tsv", "jsonl", "pairs", "csv", "parquet", "table", "rows"],
        Flag("NAME", choices=("tsv", "jsonl")),
        OUTPUT,
        "How pairs are written: tsv, jsonl. Default: tsv.",
    ] = "tsv"
    keep_remote: Annotated[bool, OUTPUT, "Leaves the parts on the hosts."] = False

    slots: Annotated[Slots, LIMITS, "Tasks at once per host. Default: its cores."] = None
    cpus: Annotated[Positive, NEEDS, "Slots that one task takes. Default: 1."] = None
    gpus: Annotated[Count, NEEDS, "GPUs that one task has to itself."] = None
    ram: Annotated[Size, NEEDS, "Memory that one task takes."] = None
    memory: Annotated[Memory, LIMITS, "sshmr's memory per slot. Default: 256M."] = 256 << 20
    retries: Annotated[Natural, Flag("N"), LIMITS, "Attempts after the first. Default: 2."] = 2
    task_timeout: Annotated[
        Seconds, LIMITS, "Time a task may go without progress; 0 is for ever. Default: 600."
    ] = 600
    host_timeout: Annotated[Seconds, LIMITS, "How long to wait for a host. Default: 120."] = 120
    allow_partial: Annotated[
        bool, LIMITS, "Finishes without unreadable files or lost hosts, and exits with 3."
    ] = False
    speculate: Annotated[bool, LIMITS, "Starts backup copies of slow tasks."] = False

    # What the front ends set, and users do not.
    program: str = "steps"  # the kind of its tasks
    script: str | None = None  # a job file, or the library's pickled steps
    query: str | None = None  # the text of `sshmr sql`
    resumable: bool = True
    detach: bool = False  # its hosts go on without the coordinator
    in_memory: bool = False
    directory: str = "."  # the base of relative paths on this machine
    named_files: dict[str, str] = {}  # paths, by the names that tasks see
    python_path: Strings = ()  # for a worker on this machine
    project: str = ""  # the digest of the caller's files, where its client's hosts keep them
    left_behind: dict[str, list[str]] = {}  # the caller's files that stay here, by their folder
    has_extensions: bool = False  # among its own modules. No process can load one a second time
    python_version: tuple[int, int] | None = None  # which pickled functions need
    requires_python: str = ""  # from the job file's header
    uv_table: str = ""  # the JSON of that header's tool.uv
    hadoop: HadoopRules | None = None

    @property
    def names_input(self) -> bool:
        """Whether an option names the input. If none does, the inventory's inputs are read."""
        return bool(self.input or self.shared_input or self.upload or self.source or self.earlier)

    @property
    def reads_hosts(self) -> bool:
        """Whether some of its input may be on one host alone."""
        is_sent = self.program == "sweep" or self.in_memory or bool(self.upload)
        return not is_sent or bool(self.input or self.shared_input or self.source or self.earlier)

    def check_input(self, cluster: Cluster) -> None:
        if not (self.names_input or any(host.inputs for host in cluster.hosts)):
            advice = "name the hosts' files with -i, or send some with --upload (- for stdin)"
            raise UsageError("the job has no input", next=advice)

    def check_output_is_free(self) -> None:
        if self.output and os.path.lexists(self.output):
            fix = "remove it, or name another folder with -o"
            raise OutputExists(f"{self.output} already exists", next=fix)

    @property
    def input_format(self) -> InputFormat:
        shared = InputFormat.__annotations__.keys() & self.__struct_fields__
        options = {name: getattr(self, name) for name in sorted(shared)}
        options |= {"name": self.format, "hadoop_lines": self.hadoop is not None}
        return cast(InputFormat, options)

    def spec(self, job_id: str, code: str, host: Host, folder: str) -> JobSpec:
        """Returns what one host is told. `code` is a digest of the job's and worker's files."""
        spec = {name: getattr(self, name, None) for name in JobSpec.__annotations__}
        spec |= {
            "script": os.path.basename(self.script) if self.script else None,
            "options": {name: getattr(self, name) for name in Step._fields},
            "python_path": self.python_path if host.is_local else (),
            "packages": bool(self.packages),  # whose URLs may hold passwords
            "env": dict.fromkeys(_THREAD_COUNTS if self.cpus else (), str(self.cpus)) | self.env,
            "host": host.name,
            "memory": None,
            "slots": None,
        }
        if self.incremental:  # before the fields that cannot change a map's output
            spec["cache_key"] = _digest(code, spec | {"left_behind": None})
        slots = self.slots or host.slots
        packages = hash((self.packages, self.uv_table))  # salted, so no password can be guessed
        only_for = job_id if self.has_extensions else None
        spec |= {
            "id": job_id,
            "work_dir": host.work_dir,
            "folder": folder,
            "ephemeral": not (self.resumable or self.detach),
            "slot_key": _digest(packages, spec["env"], spec["python_path"], slots, only_for),
            "memory": self.memory,
            "slots": slots,
            "merge_parts": self.output is None,
        }
        return cast(JobSpec, spec)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@functools.cache
def job_flags() -> dict[str, Flag]:
    """Returns the options that users can give, by their fields' names."""
    found = {}
    for name, annotation in get_type_hints(Job, include_extras=True).items():
        marks = getattr(annotation, "__metadata__", ())
        if texts := [mark for mark in marks if isinstance(mark, str)]:
            heading, help, other = [*texts, ""][:3]
            short, long = (None, other) if other.startswith("--") else (other or None, None)
            flag = next((mark for mark in marks if isinstance(mark, Flag)), Flag())
            found[name] = flag._replace(heading=heading, help=help, short=short, long=long)
    return found


def make_job(**options: Any) -> Job:
    """Checks and converts the options as users give them, with None for those left out."""
    given = {name: value for name, value in options.items() if value is not None}
    given["directory"] = current_folder()
    for name, flag in job_flags().items():
        if flag.parse and name in given:
            given[name] = flag.parse(flag.spelling(name), given[name])
    if "script" in given:
        given["script"] = flags.absolute_path("the job file", given["script"])
    given |= wanted_packages(given.get("packages", ()), given.get("script"))
    try:
        job = msgspec.convert(given, Job)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad option: {error}".replace("`$.", "`")) from None
    _check(job)
    return job


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current folder has been removed", next="cd to another") from None


def _check(job: Job) -> None:
    if job.memory < MIN_MEMORY:
        raise UsageError("--memory must be at least 16M", next="give a unit, as in 256M")
    if "-" in job.input + job.shared_input:
        raise UsageError("- is no file of a host's", next="`sshmr run` reads stdin with --upload -")
    if job.since is not None and job.until is not None and job.since >= job.until:
        raise UsageError("--since is not before --until", next="write --since 2h --until 1h")
    if 0 < (job.ram or 0) < 1 << 20:
        raise UsageError("--ram is less than 1M", next="give a unit, as in 30G")
    if job.gpus and "CUDA_VISIBLE_DEVICES" in job.env:
        raise UsageError("--gpus sets CUDA_VISIBLE_DEVICES", next="name GPUs in the inventory")
    if job.keep_remote and not job.output:
        raise UsageError("--keep-remote needs -o", next="name a folder for the manifest with -o")
    if job.format not in FORMATS:
        raise UsageError(f"there is no format {job.format!r}", next=f"use {_FORMATS}")
    with failures_as(UsageError):
        format_for(job.input_format)
    for name, value in job.env.items():
        if not name or "=" in name or "\0" in name + value:
            raise UsageError(f"{name!r} cannot be set in the environment")
