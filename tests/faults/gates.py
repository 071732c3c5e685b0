"""A word count that a test can hold in its map, shuffle or reduce, to strike at a known moment.

The job's commands call `gate STAGE`, and so does a wrapper around the host's scp.
"""

import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support import oracle
from tests.support.site import wait_for

STAGES = ("map", "shuffle", "reduce")
GATE = """#!/bin/sh
[ ! -e {folder}/closed-$1 ] || echo $$ >>{folder}/held-$1
while [ -e {folder}/closed-$1 ]; do sleep 0.1; done
"""
SCP = '#!/bin/sh\ngate shuffle\nexec {scp} "$@"\n'
MAPPER, REDUCER = "tr ' ' '\\n'", "uniq -c"
JOB = ("--mapper", f"gate map; {MAPPER}", "--reducer", f"gate reduce; {REDUCER}")


def make_files(count=6, lines=300, words=500):
    rng = random.Random(count)
    vocabulary = [f"w{n}" for n in range(words)]
    return {
        f"{number}.txt": "".join(
            " ".join(rng.choices(vocabulary, k=5)) + "\n" for _ in range(lines)
        )
        for number in range(count)
    }


def answer(files):
    return oracle.run_commands(files, MAPPER, REDUCER)


def stat_fields(pid):
    """From the state on: state, parent, group, session."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_alive(pid):
    with suppress(OSError):
        return stat_fields(pid)[0] != "Z"
    return False


def worker_of(pid):
    """The worker that started the operation to which this process belongs."""
    return int(stat_fields(os.getpgid(pid))[1])


class Gates:
    """One loopback host's."""

    def __init__(self, server):
        self.folder = server.root
        scripts = {
            "gate": GATE.format(folder=self.folder),
            "scp": SCP.format(scp=shutil.which("scp")),
        }
        for name, text in scripts.items():
            (server.bin_dir / name).write_text(text)
            (server.bin_dir / name).chmod(0o755)

    def close(self, *stages):
        for stage in stages:
            (self.folder / f"held-{stage}").touch()
            (self.folder / f"closed-{stage}").touch()

    def open(self, *stages):
        for stage in stages:
            (self.folder / f"closed-{stage}").unlink(missing_ok=True)

    def held(self, stage):
        pids = map(int, (self.folder / f"held-{stage}").read_text().split())
        return list(filter(is_alive, pids))

    def wait(self, stage):
        """The id of a process that is held in this stage."""
        return wait_for(lambda: self.held(stage), f"the job to reach its {stage}")[0]


def history(site, kind, **wanted):
    """Also while the job runs, or before it has begun."""
    with suppress(ValueError, FileNotFoundError):
        return [entry for entry in site.history(kind) if wanted.items() <= entry.items()]
    return []


def repeated_tasks(site):
    """Those that ran to their end more than once."""
    runs = Counter(entry["task"] for entry in history(site, "attempt", outcome="done"))
    return sorted(task for task, count in runs.items() if count > 1)


def wait_for_no_processes(site, seconds=10):
    wait_for(lambda: not site.processes(), "the job's processes to end", seconds)


def wait_for_end_of(pid):
    wait_for(lambda: not is_alive(pid), f"process {pid} to end", 10)
