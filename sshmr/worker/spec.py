"""What the coordinator tells a worker about the job."""

from __future__ import annotations

from typing import Any, TypedDict

from sshmr.worker.inputs import InputFormat, Split

PICKLED_STEPS = "steps.pickle"
PROJECT_ARCHIVE = ".project.zip"  # beside them: the caller's own modules and their data


class KeyLayout(TypedDict):
    """Where the key of a program's output line ends."""

    separator: str
    key_fields: int


class KeySpec(TypedDict):
    """A stretch of a key, such as -k2.1,3nr. Positions count from 1, and 0 is "to the end"."""

    first: int
    first_char: int
    last: int
    last_char: int
    numeric: bool
    reverse: bool


class HadoopRules(TypedDict):
    """Set on a job from `sshmr streaming`, whose commands then run as Hadoop would run them."""

    maps: int  # a wish, which only sets the size of a split
    least_split: int
    map_output: KeyLayout
    reduce_input_separator: str
    reduce_output: KeyLayout
    output_separator: str
    field_separator: str  # inside a key, for the specs
    partition_on: list[KeySpec] | None  # None: the default partitioner
    sort_on: list[KeySpec]
    aggregate: bool
    archives: list[str]  # the shipped files to unpack
    gzip: bool
    lazy_output: bool


class JobSpec(TypedDict):
    """A field that is also an option of `Job` is copied from there, under the same name."""

    id: str
    host: str  # its name in the inventory
    work_dir: str
    folder: str  # the job's own, within work_dir
    ephemeral: bool  # nobody will resume it, so the folder goes if the coordinator does
    slot_key: str  # jobs with equal keys may use each other's task processes
    program: str
    python_version: tuple[int, int] | None  # which pickled functions need
    script: str | None  # among the shipped files: a job file, or pickled steps
    options: dict[str, Any]  # fields of a Step, from the command line
    top: int | None
    input_format: InputFormat
    in_memory: bool  # each input file is a series of pickled pairs
    split: bool  # a command treats each line alone
    ignore_names: bool  # mappers are not told which file they read
    output_format: str  # "tsv", "jsonl", or "pairs" for the library
    merge_parts: bool  # the coordinator joins the parts in key order
    env: dict[str, str]
    packages: bool  # the job has some
    ok_exit: list[int]
    memory: int
    slots: int | None  # on this host; None is one for each core
    cache_key: str | None  # for --incremental: covers all but the input and the partitioning
    python_path: list[str]
    left_behind: dict[str, list[str]]
    hadoop: HadoopRules | None


class TaskSplit(TypedDict):
    """One split of a map task."""

    file: int  # its number in the plan
    split: Split
    copy: str | None  # where in the job's folder an upload was put
