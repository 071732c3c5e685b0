"""The manifest's account of the input, from the reports of the maps that counted."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from typing import Literal

from sshmr.coordinator.explain import listed
from sshmr.errors import JobFailed
from sshmr.job.plan import COORDINATOR, Omission, Plan, PlannedFile
from sshmr.scheduler.messages import Won
from sshmr.store.manifest import Amount, Located, Manifest
from sshmr.wording import counted, one_line
from sshmr.worker.inputs.model import needed_bytes
from sshmr.worker.inputs.reader import LINES_LOCATED

SHOWN_RECORDS = 3
SKIPPED = {
    "bad_records": "bad record",
    "empty_rows": "empty row",
    "nul_bytes": "NUL byte",
    "repeated_headers": "repeated header",
    "title_rows": "title row",
    "unfinished_lines": "unfinished line",
}


def inputs_read(plan: Plan, maps: Sequence[Won], skipped: Container[int]) -> list[Amount]:
    """One entry for each file and each host that read some of it."""
    reads = [(n, won.host, size, count) for won in maps for n, size, count in won.report["read"]]
    reads.sort(reverse=True)
    # As under a query's LIMIT, where the rest of the input cannot change the result.
    cut_short = {n for won in maps if "stopped_early" in won.report for n, *_ in won.report["read"]}
    entries: list[Amount] = []
    for number, file in enumerate(plan.files):
        own = []
        while reads and reads[-1][0] == number:
            own.append(reads.pop())
        read, planned = sum(size for _, _, size, _ in own), needed_bytes(file.first)
        is_enough = number in cut_short and read < planned
        if read != (0 if number in skipped else planned) and not is_enough:
            raise JobFailed(
                "a file was not read exactly once, so nothing was published",
                input=f"{file.first['path']}: {read:,} of {planned:,} bytes",
            )
        for host, group in groupby(own, key=lambda entry: entry[1]):
            _, _, sizes, counts = zip(*group, strict=True)
            path = _path_on(file, host)
            entries.append(Amount(host=host, path=path, bytes=sum(sizes), records=sum(counts)))
    return entries


def unparsed_files(plan: Plan, maps: Sequence[Won], allow_partial: bool) -> list[Omission]:
    """The files that have only bad records. Those are in another format, not merely flawed."""
    parsed = {n for won in maps for n, _, records in won.report["read"] if records}
    found: dict[int, Omission] = {}
    for won in maps:
        for index, reason in won.report.get("read_notes", {}).get("only_bad", ()):
            if (number := won.report["read"][index][0]) not in parsed:
                path = _path_on(plan.files[number], won.host)
                found.setdefault(number, Omission(won.host, path, f"no record parses: {reason}"))
    if found and not allow_partial:
        raise JobFailed(
            "a file has only bad records, so it is not skipped",
            input=listed(one_line(f"{o.host}: {o.path}: {o.reason}") for o in found.values()),
            next="check the pattern and the files' format; --allow-partial goes without them",
        )
    return list(found.values())


def passed_over(plan: Plan, maps: Sequence[Won]) -> Manifest:
    """What was left out on purpose, and the records that may be none."""
    noted = [(won, won.report["read_notes"]) for won in maps if "read_notes" in won.report]
    skipped: Counter[str] = Counter()
    lines: dict[int, set[tuple[int, int]]] = defaultdict(set)  # by file: starts and line counts
    for won, notes in noted:
        skipped.update(notes["skipped"])
        for index, start, count in notes["lines"]:
            lines[won.report["read"][index][0]].add((start, count))

    def first(kind: Literal["bad_records", "doubts"]) -> Iterator[Located]:
        found = (
            (won.report["read"][index][0], start, line, reason, won.host)
            for won, notes in noted
            for index, start, line, reason in notes[kind]
        )
        for number, start, line, reason, host in sorted(found)[:LINES_LOCATED]:
            line += sum(count for earlier, count in lines[number] if earlier < start)
            path = _path_on(plan.files[number], host)
            yield {"host": host, "path": path, "line": line, "reason": reason}

    return {
        "older_files": plan.older_files,
        "older_bytes": sum(file.first.get("skipped", 0) for file in plan.files),
        "pruned_files": plan.pruned_files,
        "skipped": dict(sorted(skipped.items())),
        "bad_records": list(first("bad_records")),
        "doubtful_records": list(first("doubts")),
    }


def _path_on(file: PlannedFile, host: str) -> str:
    return str((file.views.get(host) or file.views[COORDINATOR])["path"])


def _located(manifest: Manifest, records: Sequence[Located]) -> Iterator[str]:
    """Gives the first of the records, each with its place and reason."""
    for entry in records[:SHOWN_RECORDS]:
        host = f"{entry['host']}: " if len(manifest["hosts"]) > 1 else ""
        yield one_line(f"{host}{entry['path']}, line {entry['line']:,}: {entry['reason']}")


def lost_records(manifest: Manifest) -> bool:
    """Whether records were skipped, and not just titles, empty rows and the like."""
    return bool(manifest.get("bad_records"))


def skips(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if skipped := manifest.get("skipped"):
        counts = ", ".join(counted(count, SKIPPED[kind]) for kind, count in skipped.items())
        yield "skipped", "\n".join([counts, *_located(manifest, manifest["bad_records"])])


def cautions(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """What may make a complete result other than its user meant, each with a label."""
    if lost_records(manifest):
        yield from skips(manifest)
    doubts = _located(manifest, manifest.get("doubtful_records", ()))
    if places := [f"{one}; read as a record" for one in doubts]:
        yield "check", "\n".join(places)
    if (discarded := manifest.get("discarded")) and discarded["tasks"]:
        names = ", ".join(map(one_line, discarded["examples"]))
        tasks = counted(discarded["tasks"], "task")
        advice = "write results to $SSHMR_OUTPUT_DIR, and scratch files to $TMPDIR"
        found = f"files that {tasks} left in the current folder, such as {names}"
        yield "discarded", f"{found}\n{advice}"


def warn_of_cautions(manifest: Manifest) -> None:
    """For the library's callers, who see no summary."""
    for label, text in cautions(manifest):
        warnings.warn(f"{label}: {text}", stacklevel=2)
