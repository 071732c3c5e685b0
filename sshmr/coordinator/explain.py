"""Words for failures: where, what, and what to do next. Equal errors become one message."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap

from msgspec.structs import replace

from sshmr.coordinator.nodes import Node
from sshmr.errors import HostError, JobFailed, SshmrError, UsageError
from sshmr.inventory import LOCAL, fold_hosts
from sshmr.job.plan import Plan, PlannedFile
from sshmr.scheduler.messages import Abort, Problem

LISTED_LINES = 20
STDERR_LINES = 12
SHOWN_AT_EACH_END = 6
SHOWN_CHARACTERS = 300


def listed(lines: Iterable[str]) -> str:
    rows = list(lines)
    more = [f"and {len(rows) - LISTED_LINES:,} more"] if len(rows) > LISTED_LINES else []
    return "\n".join(rows[:LISTED_LINES] + more)


def tail(log: str) -> str:
    return "\n".join(line[-500:] for line in log.strip().splitlines()[-STDERR_LINES:])


def folded(errors: Mapping[str, SshmrError]) -> SshmrError:
    """One error for many hosts. Details that differ between them are given host by host."""
    alike: dict[str, dict[str, SshmrError]] = defaultdict(dict)
    for host, error in errors.items():
        alike[error.message][host] = error
    merged = []
    for message, group in alike.items():
        details = {}
        for label in dict.fromkeys(label for error in group.values() for label in error.details):
            texts: dict[str, list[str]] = defaultdict(list)
            for host, error in group.items():
                texts[error.details.get(label, "")].append(host)
            by_host = (f"{fold_hosts(hosts)}: {text}" for text, hosts in texts.items() if text)
            details[label] = next(iter(texts)) if len(texts) == 1 else listed(by_host)
        place = "" if list(group) == [LOCAL] else f"{fold_hosts(group)}: "
        merged.append(SshmrError(place + message, **details))
    kind = UsageError if all(isinstance(e, UsageError) for e in errors.values()) else HostError
    return kind("\n".join([*map(str, merged[:-1]), merged[-1].message]), **merged[-1].details)


def job_failure(abort: Abort, files: Sequence[PlannedFile], nodes: Mapping[str, Node]) -> JobFailed:
    hosts = fold_hosts(dict.fromkeys(abort.hosts))
    named = filter(None, map(nodes.get, abort.hosts))
    why = listed(f"{node.name}: {node.error.message}" for node in named if node.error)
    match abort.cause:
        case "lost-input":
            views = (view for number in abort.files for view in files[number].views.items())
            error = JobFailed(
                f"lost {hosts}, and no other host has this input",
                input=listed(f"{host}: {view['path']}" for host, view in views),
                cause=why,
            )
            error.resume_when = "once it is back; with --allow-partial it goes without"
        case "no-hosts":
            error = JobFailed(f"lost every host: {hosts}", cause=why)
            error.resume_when = "once they are back"
        case "mismatch":
            error = JobFailed(
                "the reducers did not read what the mappers wrote, so nothing was published",
                next="check the hosts' disks and memory, and run the job anew",
            )
        case "transfer":
            last = abort.problems[-1]
            copy = " to ".join(abort.hosts) if len(abort.hosts) > 1 else ""
            error = JobFailed(last.message + on_hosts([last.host]), **last.details, copy=copy)
        case "task":
            last, tries, several = abort.problems[-1], len(abort.problems), len(abort.hosts) > 1
            names = abort.hosts if last.file is None else map(files[last.file].read_by, abort.hosts)
            message = last.message + on_hosts(names)
            if tries > 1:
                message += f" ({tries} attempts{' at one task' if several else ''})"
            error = JobFailed(message, **{"host": last.host if several else "", **last.details})
            if last.kind != "disk-full":
                error.task = abort.task
    error.advise()
    return error


def with_stderr(problem: Problem, log: str) -> Problem:
    return replace(problem, details={**problem.details, "stderr": tail(log)})


def failure_reason(problem: Problem) -> str:
    """Puts a failure in one line, for a job that goes on without what failed."""
    causes = problem.message, problem.details.get("status"), problem.details.get("stderr")
    return ": ".join(filter(None, causes)).replace("\n", " ")


def on_hosts(hosts: Iterable[str]) -> str:
    """The end of a sentence. A job without a cluster has only one place, which goes unsaid."""
    names = list(dict.fromkeys(hosts))
    return "" if names == [LOCAL] else f" on {fold_hosts(names)}"


def hosts_without_input(
    unmatched: Mapping[str, Sequence[str]], without_inputs: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Notes on hosts that give no input, which may be meant and may be a slip."""
    for pattern, hosts in unmatched.items():
        yield "note", f"no file matches {pattern} on {fold_hosts(hosts)}"
    if without_inputs:
        yield "note", f"the inventory gives no inputs for {fold_hosts(without_inputs)}"


def can_rerun(plan: Plan, job_id: str) -> bool:
    """Not where the input is a copy in the job's record, or a --source command's output."""
    return not any(f.download or job_id in f.first.get("real_path", "") for f in plan.files)


def fold_stderr(logs: Iterable[tuple[str, str]], whole: str = "") -> str:
    """Folds hosts' logs into a few lines, equal ones into one. `whole` says how to see them all."""
    hosts: dict[str, Counter[str]] = defaultdict(Counter)
    for host, log in logs:
        for line in filter(str.strip, log.split("\n")):
            hosts[line][host] += 1
    if (hidden := len(hosts) - 2 * SHOWN_AT_EACH_END) <= 1:
        return "\n".join(starmap(_described, hosts.items()))
    lines = list(hosts.items())
    first = starmap(_described, lines[:SHOWN_AT_EACH_END])
    last = starmap(_described, lines[-SHOWN_AT_EACH_END:])
    return "\n".join([*first, f"... and {hidden:,} other lines{whole}", *last])


def _described(line: str, hosts: Counter[str]) -> str:
    text = line.rstrip()
    if len(text) > SHOWN_CHARACTERS:
        text = text[:SHOWN_CHARACTERS] + "..."
    if list(hosts) != [LOCAL]:
        text = f"{fold_hosts(hosts)}: {text}"
    return f"{text}  ({hosts.total():,} times)" if hosts.total() > 1 else text
