"""Shows a rehearsal: the records at each stage, and what the full job would read."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest

from sshmr.cli.terminal import clipped, say, write_lines, write_out
from sshmr.coordinator.commands.sample import rehearse
from sshmr.coordinator.explain import fold_stderr, hosts_without_input, listed
from sshmr.errors import labelled
from sshmr.inventory import Cluster, fold_hosts
from sshmr.job.options import Job
from sshmr.job.plan import Plan
from sshmr.wording import counted, one_line, printable, size
from sshmr.worker.task.sample import SHOWN_RECORDS, ViewReport

SHOWN_FILES = 5

StageViews = list[tuple[str, ViewReport]]  # one point of the job, on each host that got there


def _converse(stdin_is_data: bool, text: str, wants_line: bool) -> bytes:
    write_out(printable(text).encode())
    # Unbuffered, so that Ctrl-C can end the program while this thread waits.
    source = "/dev/tty" if stdin_is_data else 0
    if wants_line:
        with suppress(OSError), open(source, "rb", 0, closefd=stdin_is_data) as keyboard:
            return keyboard.readline()
    return b""


def show_sample(job: Job, cluster: Cluster, limit: int, quiet: bool) -> int:
    rehearsal = rehearse(job, cluster, limit, partial(_converse, "-" in job.upload))
    plan = rehearsal.plan
    mapped = ([(host, view) for view in views] for host, views in rehearsal.mapped.items())
    stages: list[StageViews] = [list(filter(None, stage)) for stage in zip_longest(*mapped)]
    stages += ([("", view)] for view in rehearsal.reduced)
    write_lines(chain(*map(_stage_lines, _without_repeats(stages)), _full_job(plan)))
    rows = [*_notes(stages, job), *hosts_without_input(plan.unmatched, plan.without_inputs)]
    effects = {
        "without": listed(f"{o.host}: {o.path or 'all'}: {o.reason}" for o in plan.omitted),
        "counted": listed(f"{name}: {n:,}" for name, n in sorted(rehearsal.counters.items())),
        "stderr": fold_stderr(rehearsal.logs),
    }
    rows += ((label, text) for label, text in effects.items() if text)
    if rows or not (quiet or rehearsal.error):
        heading = f"a rehearsal on up to {counted(limit, 'record')} per host: no output was written"
        say("\n" + labelled(heading, rows))
    if rehearsal.error:
        raise rehearsal.error
    return 0


def _records(stage: StageViews) -> int:
    return sum(view["records"] for _, view in stage)


def _finished(stage: StageViews) -> bool:
    return all(view["finished"] for _, view in stage)


def _without_repeats(stages: list[StageViews]) -> Iterator[StageViews]:
    """Leaves out the stages that a failure kept from starting, and output that was just shown."""
    before: list[list[str]] | None = None
    for stage in stages:
        shown = [view["shown"] for _, view in stage]
        repeat = stage[0][1]["name"] == "output" and shown == before
        if not repeat and (_records(stage) or _finished(stage)):
            yield stage
        before = shown


def _stage_lines(stage: StageViews) -> Iterator[str]:
    first = stage[0][1]
    amount = counted(_records(stage), "key" if first["name"] == "grouped" else "record")
    details = [amount, first["detail"], "" if _finished(stage) else "before the failure"]
    yield f"{first['name']}: {' '.join(filter(None, details))}"
    # Each host's first record, then each one's second, so that an odd host shows.
    turns = zip_longest(*([(host, text) for text in view["shown"]] for host, view in stage))
    hosts = [host for host, _ in stage]
    picked = list(islice(filter(None, chain(*turns)), SHOWN_RECORDS))
    indent = max((len(host) + 2 for host, _ in picked), default=0) * (len(stage) > 1)
    for host, text in sorted(picked, key=lambda pair: hosts.index(pair[0])):
        yield clipped(f"  {host.ljust(indent)[:indent]}{one_line(text)}", otherwise=400)
    if more := _records(stage) - len(picked):
        yield f"  and {more:,} more"
    yield ""


def _full_job(plan: Plan) -> Iterator[str]:
    total = size(sum(file.first["size"] for file in plan.files))
    tasks = counted(len(plan.maps), "map task")
    hosts = f" on {counted(len(plan.slots), 'host')}" if len(plan.slots) > 1 else ""
    files = counted(len(plan.files), "file")
    yield f"the full job would read {total} in {files}, as {tasks}{hosts}"
    largest = sorted(plan.files, key=lambda file: -file.first["size"])
    for file in largest[:SHOWN_FILES]:
        place = f"{fold_hosts(file.hosts)}: " if file.hosts and hosts else ""
        yield f"  {size(file.first['size']):>10}  {place}{one_line(file.first['path'])}"
    if rest := largest[SHOWN_FILES:]:
        rest_size = size(sum(file.first["size"] for file in rest))
        yield f"  {rest_size:>10}  in {counted(len(rest), 'more file')}"


def _notes(stages: list[StageViews], job: Job) -> Iterator[tuple[str, str]]:
    for before, stage in zip([None, *stages], stages, strict=False):
        name, tabbed = stage[0][1]["name"], [view["tabbed"] for _, view in stage]
        if not _finished(stage):
            return
        if not (records := _records(stage)):
            role = {"mapped": "mapper", "reduced": "reducer"}.get(name)
            if before is None:
                yield "note", "the input holds no records"
            elif role:
                yield "note", f"the {role} emitted nothing; if it filters, try a larger --sample"
            return
        if None not in tabbed and (bare := records - sum(filter(None, tabbed))):
            which = f"{bare:,} of the mapper's {records:,} lines have no tab, and are all key"
            if bare == records:
                which = "the mapper's lines have no tab, so each whole line is a key"
            advice = "" if job.aggregate == "count" else "\nto give a value, print key<TAB>value"
            yield "note", which + advice
