"""The few lines that follow a job, made from its manifest. A row without text is left out."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from sshmr.cli.terminal import say
from sshmr.coordinator.explain import fold_stderr, hosts_without_input, listed
from sshmr.coordinator.output.manifest import cautions, skips
from sshmr.coordinator.shuffle.routes import REFUSED
from sshmr.errors import labelled
from sshmr.inventory import fold_hosts
from sshmr.report.wording import bytes_by_route, describe_moves, describe_relays, describe_skew
from sshmr.store.history import AttemptEvent, Notes
from sshmr.store.manifest import Manifest
from sshmr.store.record import JobRecord
from sshmr.wording import counted, duration, one_line, size

PARTIAL = 3
WORTH_A_REPORT_SECONDS = 10
BOTTLENECK_SHARE, BOTTLENECK_SECONDS = 0.25, 2
CROWDED_ROWS = 100_000
DOMINANT_SHARE = 0.4
DOMINANT_MIN_RECORDS = 1000


def conclude(record: JobRecord, manifest: Manifest, quiet: bool) -> int:
    """Prints the summary and returns the exit status. Gaps and doubts show even when quiet."""
    state, seconds = "done" if manifest["complete"] else "PARTIAL", manifest["timings"]["seconds"]
    news = (_totals(record, manifest), _shuffle(manifest), _notes(record, manifest))
    rows = [] if quiet else list(chain(*news))
    notes = record.load("notes", Notes) or Notes()
    if notes.worth_splitting and not quiet:
        path = one_line(notes.worth_splitting)
        advice = "if the mapper treats each line alone, --split shares it out"
        rows.append(("hint", f"one task read all of {path} while cores were idle; {advice}"))
    rows += cautions(manifest)
    rows.append(("stderr", _stderr(record, notes)))
    rows += hosts_without_input(manifest["unmatched"], manifest["without_inputs"])
    rows += _omissions(record, manifest)
    if seconds >= WORTH_A_REPORT_SECONDS and not quiet:
        rows.append(("report", f"sshmr report {record.id}"))
    if rows := [(label, text) for label, text in rows if text]:
        say(labelled(f"{state} in {duration(seconds)}: job {record.id}", rows))
    return 0 if manifest["complete"] else PARTIAL


def _totals(record: JobRecord, manifest: Manifest) -> Iterator[tuple[str, str]]:
    inputs, parts, job = manifest["inputs"], manifest["parts"], record.request.job
    if job.script and job.file and job.program == "steps":
        yield "job", job.script  # a word that was meant for --file may have become the job
    records = counted(sum(entry["records"] for entry in inputs), "record")
    read = f"{records}, {size(sum(entry['bytes'] for entry in inputs))}"
    hosts = counted(len({entry["host"] for entry in inputs}), "host")
    spread = f" on {hosts}" if len(manifest["hosts"]) > 1 else ""
    yield "read", f"{read}, in {counted(manifest['files'], 'file')}{spread}"
    if older := manifest.get("older_files"):
        flag = "--modified-since" if job.since is None else "--since"
        yield "older", f"{counted(older, 'file')} left out by {flag}"
    if before := manifest.get("older_bytes"):
        yield "older", f"{size(before)} at the starts of files, from before --since"
    if pruned := manifest.get("pruned_files"):
        yield "pruned", f"{counted(pruned, 'file')} whose paths fail the query's conditions"
    yield from describe_moves(manifest.get("downloads", {}), manifest.get("packages"))
    if not manifest.get("bad_records"):  # or it is among the cautions
        yield from skips(manifest)
    place = f" in {counted(len(parts), 'part')} to {job.output}" if job.output else ""
    if job.keep_remote:
        place = f", kept on the hosts; {job.output} locates them"
    elif job.reducer and not (job.output or job.reducers) and len(parts) > 1:
        place = f", from {len(parts)} reducers; -n 1 has one see everything"
    yield "wrote", counted(sum(part["records"] for part in parts), "record") + place
    if formulas := manifest.get("quoted_formulas"):
        cells = counted(formulas, "cell")
        yield "quoted", f"{cells} that a spreadsheet would run as a formula, with an apostrophe"
    if files := manifest.get("output_files"):
        amount = f"{counted(len(files), 'file')}, {size(sum(file['bytes'] for file in files))}"
        yield "files", f"{amount}, in {job.output}/files"
    if job.keep_remote and job.output:
        words = ("sshmr run", record.request.cluster.named_by, "--from", shlex.quote(job.output))
        yield "next", " ".join(filter(None, words)) + " ... reads them where they are"
    yield "counted", listed(f"{name}: {n:,}" for name, n in manifest["counters"].items())


def _shuffle(manifest: Manifest) -> Iterator[tuple[str, str]]:
    transfers, timings = manifest["transfers"], manifest["timings"]
    moved = bytes_by_route(transfers)
    ways = {"direct": "by direct scp", "relay": "by relay through this machine"}
    yield "shuffle", ", ".join(f"{size(moved[r])} {way}" for r, way in ways.items() if r in moved)
    yield "relay", listed(describe_relays(transfers))
    # The relay held the job up if most bytes took it, and went on long after the last map.
    refused = sum(t["bytes"] for t in transfers if t.get("reason") == REFUSED.reason)
    if 2 * refused > moved["direct"] + moved["relay"]:
        late = timings["shuffle"]["end"] - timings["map"]["end"]
        if late >= max(BOTTLENECK_SECONDS, BOTTLENECK_SHARE * timings["seconds"]):
            yield "hint", f"the relay was the bottleneck; for direct copies, {REFUSED.fix}"


def _notes(record: JobRecord, manifest: Manifest) -> Iterator[tuple[str, str]]:
    packages = manifest["packages"]["versions"] if "packages" in manifest else {}
    differing = (
        f"{name} " + ", ".join(f"{one} on {fold_hosts(on)}" for one, on in versions.items())
        for name, versions in packages.items()
        if len(versions) > 1
    )
    yield "differ", listed(differing)
    tasks = manifest["tasks"]
    if tasks["cached_maps"]:
        yield "reused", f"{tasks['cached_maps']:,} of {counted(tasks['maps'], 'map')}"
    if failed := tasks["failed_attempts"]:
        yield "retried", f"{counted(failed, 'attempt')}: sshmr logs {record.id}"
    slots = sum(host["slots"] for host in manifest["hosts"]) or 1
    yield "lost", fold_hosts(manifest["lost_hosts"])
    for number, shuffle in enumerate(manifest["shuffles"], 1):
        skew = describe_skew(shuffle, DOMINANT_SHARE)
        most, rows = max(shuffle["partitions"]), sum(shuffle["partitions"])
        if skew and shuffle["emitted"] >= DOMINANT_MIN_RECORDS:
            yield "skew", skew
        elif record.request.job.query and most > max(CROWDED_ROWS, rows * (0.5 + 0.5 / slots)):
            text = f"one task of reduce {number} got {most:,} of {rows:,} rows"
            yield "skew", f"{text}; --explain shows how they were sent"


def _stderr(record: JobRecord, notes: Notes) -> str:
    attempts = (event for event in record.history() if isinstance(event, AttemptEvent))
    logs = {event.task: (event.host, event.log) for event in attempts if event.outcome == "done"}
    by_task = (logs[task] for task in sorted(logs))
    return fold_stderr([*notes.source_logs, *by_task], f": sshmr logs {record.id}")


def _omissions(record: JobRecord, manifest: Manifest) -> Iterator[tuple[str, str]]:
    paths: dict[str, list[str]] = defaultdict(list)
    for entry in manifest["omitted"]:
        cause = f"{entry['host'] or 'here'}: {entry['reason']}"
        paths[cause].append(f"  {one_line(entry['path'] or 'all its input')}")
    lines = (line for cause, found in paths.items() for line in (cause, *sorted(found)))
    yield "without", listed(lines)
    if unclean := record.status().unclean:
        key = " and the job key" if record.request.cluster.peer_auth == "job-key" else ""
        yield "left", f"a work folder{key} on {fold_hosts(unclean)}: sshmr clean {record.id}"
