"""Words for a job's request, what it did and its logs, which the commands and the report share."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from sshmr.coordinator.explain import can_rerun, on_hosts
from sshmr.inventory import fold_hosts
from sshmr.job.options import Job
from sshmr.store import history
from sshmr.store.manifest import Copies, PackageVersions, ShuffleTotals
from sshmr.store.record import JobRecord
from sshmr.wording import one_line, size


def _quoted(word: str) -> str:
    """Quotes a word for the shell. shlex would bury an awk program's own quotes under more."""
    return '"{}"'.format(re.sub(r'["$`\\]', r"\\\g<0>", word)) if "'" in word else shlex.quote(word)


def describe_work(job: Job) -> str:
    """Returns the options that say what the job computes, as they would be typed."""
    if job.in_memory or job.program == "sweep":
        return "map_reduce()" if job.in_memory else "map()"
    if job.query is not None:
        return f"sql {_quoted(' '.join(job.query.split()))}"
    words = [os.path.basename(job.script)] if job.script else []
    for name in ("mapper", "combiner", "reducer", "aggregate", "top"):
        if (value := getattr(job, name)) is not None:
            words += [f"--{name}", str(value)]
    plain = "no mapper or reducer" if job.program == "steps" else job.program
    return " ".join(map(_quoted, words)) or plain


def describe_input(job: Job) -> str:
    options = {"-i": job.input, "--shared-input": job.shared_input, "--upload": job.upload}
    options |= {"--source": job.source, "--from": job.earlier}
    words = [word for name, found in options.items() for glob in found for word in (name, glob)]
    for flag, edge in (("--since", job.since), ("--until", job.until)):
        if edge:
            words += [flag, datetime.fromtimestamp(edge).astimezone().isoformat(timespec="seconds")]
    return "" if job.in_memory else shlex.join(words)


def describe_job(job: Job) -> str:
    return one_line(f"{describe_work(job)} {describe_input(job)}".strip())


def describe_event(event: history.TimedEvent) -> str:
    match event:
        case history.AttemptEvent():
            return event.task
        case history.CopyEvent():
            return " ".join(filter(None, ["a", event.route, "copy from", event.source]))
        case history.CollectEvent():
            return f"fetching the part of {event.task}"
    return "an early merge"


def describe_skew(shuffle: ShuffleTotals, least_share: float) -> str | None:
    """Names the heaviest key, if it has at least that share of the records."""
    for heavy in shuffle["heaviest_keys"][:1]:
        if (share := heavy["estimated_records"] / max(1, shuffle["emitted"])) >= least_share:
            return f"the key {heavy['key'][:40]!r} has about {min(share, 1):.0%} of the records"
    return None


def describe_moves(
    downloads: Mapping[str, int], packages: PackageVersions | None
) -> Iterator[tuple[str, str]]:
    """Says what crossed this machine's link so that the job could start, each with a label."""
    if packages and packages["sent_bytes"]:
        yield "sent", f"{size(packages['sent_bytes'])} of {', '.join(packages['versions'])}"
    if hosts := fold_hosts(host for host, moved in downloads.items() if moved):
        amount = size(sum(downloads.values()))
        yield "fetched", f"{amount} from {hosts}, and computed here in place of sending DuckDB"


def describe_relays(transfers: Iterable[Copies]) -> list[str]:
    """Returns a line for each reason why scp could not be used, with the hosts at both ends."""
    blocked: dict[str, list[Copies]] = defaultdict(list)
    for transfer in transfers:
        if "reason" in transfer:
            blocked[transfer["reason"]].append(transfer)
    return [
        f"{fold_hosts(t['from'] for t in pairs)} to {fold_hosts(t['to'] for t in pairs)}: {why}"
        for why, pairs in blocked.items()
    ]


def bytes_by_route(transfers: Iterable[Copies]) -> Counter[str]:
    moved: Counter[str] = Counter()
    for transfer in transfers:
        moved[transfer["route"]] += transfer["bytes"]
    return moved


@dataclass
class Log:
    """One attempt or copy, or several of the same task that ended alike."""

    what: str
    host: str
    message: str  # empty unless it failed
    rows: list[tuple[str, str]]  # the details of the failure
    stderr: str
    times: int = 0

    @property
    def title(self) -> str:
        times = f" {self.times} times" if self.times > 1 else ""
        return self.what + on_hosts([self.host]) + (f", failed{times}" if self.message else "")


def gather_logs(record: JobRecord, events: Iterable[history.HistoryEvent]) -> list[Log]:
    """Returns the logs of these events: failed ones first, and then by host and task."""
    plan = record.plan()
    repeatable = record.request.cluster.hosts and plan and can_rerun(plan, record.id)
    logs: dict[str, Log] = {}
    for event in events:
        if isinstance(event, history.HostEvent) or not (event.problem or event.log):
            continue
        what, problem = describe_event(event), event.problem
        details = dict(problem.details if problem else {})
        if problem and repeatable and isinstance(event, history.AttemptEvent):
            details["rerun"] = f"sshmr rerun {record.id} {what}"
        rows = [(label, text) for label, text in details.items() if text and label != "stderr"]
        log = Log(what, event.host, problem.message if problem else "", rows, event.log)
        logs.setdefault(repr(log), log).times += 1
    return sorted(logs.values(), key=lambda log: (not log.message, log.host, log.what))
