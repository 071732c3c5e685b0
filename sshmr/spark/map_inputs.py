"""Plans the input, and says how each map task gets its bytes.

The worker opens a path itself. Only the JVM can open a URL, so Spark fetches its files whole,
or a large text file as lines, and the task stores them for the worker's own readers.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

from py4j.protocol import Py4JJavaError
from pyspark import RDD, SparkContext

from sshmr.coordinator.explain import listed
from sshmr.coordinator.planning.search import list_here
from sshmr.coordinator.planning.steps import check_splittable, keeps_files_whole, tasks_between
from sshmr.errors import JobFailed, UsageError
from sshmr.job.options import Job
from sshmr.job.plan import Plan, PlannedFile, Range, plan_maps, plan_shuffles
from sshmr.spark.executor import HOST
from sshmr.spark.session import cause_of
from sshmr.worker import inputs
from sshmr.worker.host.discovery import find_cuts
from sshmr.worker.task.program import JobShape

WHOLE_SHARE = 4  # a file above this fraction of --memory is split where it can be
MAX_WHOLE_BYTES = 2**31 - 16  # a Java array
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_FILE_URL = re.compile(r"^file:(//(localhost)?)?(?=/)")


class MapInput(NamedTuple):
    """Map tasks, and an RDD with one partition for each."""

    delivery: str  # as in executor.Order
    maps: list[list[Range]]
    rdd: RDD[Any]


def list_paths(job: Job) -> inputs.Listing:
    """Lists the input that is no URL. It needs no Spark, so a typo is reported at once."""
    patterns = [_FILE_URL.sub("", pattern) for pattern in job.shared_input]
    listing = list_here(job, [pattern for pattern in patterns if not _URL.match(pattern)])
    if listing["unmatched"]:
        raise _no_match(listing["unmatched"][0])
    if listing["unreadable"]:
        raise JobFailed(
            "some input cannot be read",
            input=listed(f"{entry['path']}: {entry['reason']}" for entry in listing["unreadable"]),
            next="fix the permissions or narrow the pattern",
        )
    return listing


def _no_match(pattern: str) -> UsageError:
    return UsageError(
        f"no file matches {pattern}",
        next="check the pattern; this machine lists the files, so it must see them too",
    )


def plan_input(
    context: SparkContext, job: Job, listing: inputs.Listing, shape: JobShape
) -> tuple[Plan, list[MapInput]]:
    """Call it once an executor has joined, since only then does Spark know of its cores."""
    hosts = {HOST: context.defaultParallelism}
    uncut = keeps_files_whole(job, shape["maps_by_command"])
    paths = [PlannedFile({HOST: file}) for file in listing["files"]]
    remote, older = _list_urls(context, job, uncut)
    whole = [file for file in remote if not file.first["splittable"]]
    files = paths + whole
    feeds = []
    maps = plan_maps(paths, hosts, uncut)
    if job.split_lines and remote:
        raise UsageError("--split-lines cannot cut a URL's file", next="mount it, or use --split")
    if job.split_lines:
        check_splittable(paths)
        views: list[Any] = [file.first for file in paths]
        maps = tasks_between(paths, find_cuts(None, views, job.input_format, job.split_lines))
    if maps:
        feeds.append(MapInput("path", maps, context.parallelize([], len(maps))))
    for ranges in plan_maps(whole, hosts, uncut):
        urls = ",".join(_literal(whole[part.file].first["path"]) for part in ranges if part.end)
        rdd = context.binaryFiles(urls).coalesce(1) if urls else context.parallelize([], 1)
        renumbered = [part._replace(file=part.file + len(paths)) for part in ranges]
        feeds.append(MapInput("files", [renumbered], rdd))
    for file in (file for file in remote if file.first["splittable"]):
        feeds.append(_split_lines(context, file, len(files), job.memory // WHOLE_SHARE))
        files.append(file)
    maps = [ranges for feed in feeds for ranges in feed.maps]
    shuffles = plan_shuffles(shape["shuffles"], hosts)
    return Plan(hosts, files, maps, shuffles, older_files=listing["older"] + older), feeds


def _split_lines(context: SparkContext, file: PlannedFile, number: int, size: int) -> MapInput:
    rdd: RDD[Any] = context.newAPIHadoopFile(
        _literal(file.first["path"]),
        "org.apache.hadoop.mapreduce.lib.input.TextInputFormat",
        "org.apache.hadoop.io.LongWritable",
        "org.apache.hadoop.io.Text",
        conf={
            "textinputformat.record.delimiter": "\n",  # a CR is left for sshmr's reader to judge
            "mapreduce.input.fileinputformat.split.minsize": str(size),
            "mapreduce.input.fileinputformat.split.maxsize": str(size),
        },
        batchSize=0,
    )
    starts = [index * size for index in range(rdd.getNumPartitions())]
    maps = [[Range(number, *edges)] for edges in pairwise([*starts, file.first["size"]])]
    return MapInput("lines", maps, rdd)


def _literal(url: str) -> str:
    """Escapes a URL, since Spark takes a list of globs with commas between them."""
    place, path = re.findall(r"(?s)([^:]*:(?://[^/]*)?)(.*)", url)[0]
    return str(place + re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path).replace(",", r"{\,}"))


def _list_urls(context: SparkContext, job: Job, uncut: bool) -> tuple[list[PlannedFile], int]:
    """Returns the URLs' files, and how many --modified-since left out."""
    java: Any = context._jvm
    hadoop, conf = java.org.apache.hadoop, context._jsc.hadoopConfiguration()
    files: dict[str, PlannedFile] = {}
    older = set()
    for url in (one for one in job.shared_input if _URL.match(one) and not _FILE_URL.match(one)):
        try:
            pattern = hadoop.fs.Path(url)
            system = pattern.getFileSystem(conf)
            found = list(_files_under(system, system.globStatus(pattern) or ()))
            for status in found:
                path, size = status.getPath(), status.getLen()
                if job.modified_since and status.getModificationTime() < 1000 * job.modified_since:
                    older.add(path.toString())
                    continue
                splittable = not uncut and size > job.memory // WHOLE_SHARE
                if splittable:
                    codec = hadoop.io.compress.CompressionCodecFactory(conf).getCodec(path)
                    with closing(system.open(path)) as stream:
                        head = bytes(stream.readNBytes(inputs.limits.HEAD_BYTES))
                    splittable = not codec and _is_plain_text(head, job)
                files[path.toString()] = _planned(path.toString(), size, splittable)
        except Py4JJavaError as error:
            raise UsageError(
                f"Spark cannot open {url}",
                cause=cause_of(error),
                next="check the URL, and that Spark has its file system's jars and credentials",
            ) from None
        if not found:
            raise _no_match(url)
    return [files[url] for url in sorted(files)], len(older)


def _files_under(system: Any, statuses: Any) -> Iterator[Any]:
    for status in statuses:
        if status.getPath().getName().startswith((".", "_")):
            continue  # Spark's readers pass over these, even when they are named
        if status.isDirectory():
            yield from _files_under(system, system.listStatus(status.getPath()))
        else:
            yield status


def _is_plain_text(head: bytes, job: Job) -> bool:
    file_format = inputs.format_for(job.input_format)
    is_decoded = "encoding" in file_format.takes
    return (
        file_format.line_by_line
        and inputs.text.codec_name(job.encoding) == "utf-8"
        and not inputs.archives.recognise(head, "")
        and not inputs.text.objection(head, job.encoding)
        and (is_decoded or not head.startswith(codecs.BOM_UTF8))  # Hadoop drops it
        and (b"\n" in head or b"\r" not in head)  # Spark cuts at LF alone
    )


def _planned(url: str, size: int, splittable: bool) -> PlannedFile:
    if size > MAX_WHOLE_BYTES and not splittable:
        raise UsageError(
            "Spark cannot hand over a file of 2 GiB or more, unless it may cut it at lines",
            input=url,
            next="mount it and give its path; a command over plain UTF-8 lines may take --split",
        )
    # The executor tells a compressed file, once it has the bytes.
    unpacked = {"compressed": False, "compression": None}
    view: Any = {"path": url, "size": size, "splittable": splittable, **unpacked}
    return PlannedFile({HOST: view})
