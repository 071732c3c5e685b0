"""Words for a job's request and for what it did, which the commands and the report share."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable

from sshmr.inventory import fold_hosts
from sshmr.job.options import Job
from sshmr.store.history import AttemptEvent, CollectEvent, CopyEvent, TimedEvent
from sshmr.store.manifest import Copies, ShuffleTotals
from sshmr.wording import one_line


def _quoted(word: str) -> str:
    """Quotes a word for the shell. shlex would bury an awk program's own quotes under more."""
    return '"{}"'.format(re.sub(r'["$`\\]', r"\\\g<0>", word)) if "'" in word else shlex.quote(word)


def describe_work(job: Job) -> str:
    """Returns the options that say what the job computes, as they would be typed."""
    words = [os.path.basename(job.script)] if job.script and not job.in_memory else []
    for name in ("mapper", "combiner", "reducer", "aggregate", "top"):
        if (value := getattr(job, name)) is not None:
            words += [f"--{name}", str(value)]
    if job.in_memory:
        return "map_reduce()"
    if job.query is not None:
        words = ["sql", " ".join(job.query.split())]
    plain = "no mapper or reducer" if job.program == "steps" else job.program
    return " ".join(map(_quoted, words)) or plain


def describe_input(job: Job) -> str:
    options = {"-i": job.input, "--shared-input": job.shared_input, "--upload": job.upload}
    options |= {"--source": job.source, "--from": job.earlier}
    words = (word for name, found in options.items() for glob in found for word in (name, glob))
    return "" if job.in_memory else shlex.join(words)


def describe_job(job: Job) -> str:
    return one_line(f"{describe_work(job)} {describe_input(job)}".strip())


def describe_event(event: TimedEvent) -> str:
    match event:
        case AttemptEvent():
            return event.task
        case CopyEvent():
            return " ".join(filter(None, ["a", event.route, "copy from", event.source]))
        case CollectEvent():
            return f"fetching the part of {event.task}"
    return "an early merge"


def describe_skew(shuffle: ShuffleTotals, least_share: float) -> str | None:
    """Names the heaviest key, if it has at least that share of the records."""
    for heavy in shuffle["heaviest_keys"][:1]:
        if (share := heavy["estimated_records"] / max(1, shuffle["emitted"])) >= least_share:
            return f"the key {heavy['key'][:40]!r} has about {min(share, 1):.0%} of the records"
    return None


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
