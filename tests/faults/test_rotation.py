"""However a log's rotation falls into a job, each line is counted once, or the job fails."""

import gzip
import itertools
import os
import random
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest

import sshmr
from sshmr.errors import SshmrError
from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import SplitReader, list_files, listing

STYLES = ["rename", "compress", "copytruncate", "copytruncate compress"]
LINES = {"name": "lines"}


class Log:
    """A log and its generations. `steps` rotates them as logrotate does, a call at a time."""

    def __init__(self, folder, style):
        folder.mkdir()
        self.path, self.style, self.pattern = folder / "app.log", style, f"{folder}/app.log*"
        self.suffix = ".gz" if "compress" in style else ""
        self.kept, self.lines, self._numbers = 0, [], itertools.count()
        self.path.touch()
        self.write()
        for _ in self.steps(3):
            pass
        self.early = set(self.lines)

    def write(self):
        lines = [f"line {next(self._numbers)}" for _ in range(20)]
        self.lines += lines
        with self.path.open("a") as file:
            file.write("\n".join([*lines, ""]))

    def steps(self, rotations):
        first = self.path.with_suffix(".log.1")
        for _ in range(rotations):
            for n in range(self.kept, 0, -1):
                yield os.rename(*(f"{self.path}.{k}{self.suffix}" for k in (n, n + 1)))
            self.kept += 1
            if "copytruncate" in self.style:
                yield from self._create(first, self.path.read_bytes())
                yield os.truncate(self.path, 0)
            else:
                yield self.path.rename(first)
                yield self.path.touch()
            if self.suffix:
                yield from self._create(f"{first}.gz", gzip.compress(first.read_bytes()))
                yield first.unlink()
            yield self.write()

    def _create(self, path, content):
        with open(path, "xb", buffering=0) as file:
            yield
            yield file.write(content[:40])
            yield file.write(content[40:])

    def check(self, found):
        assert len(found) == len(set(found)), "a line was counted twice"
        assert self.early <= set(found) <= set(self.lines)


@pytest.mark.parametrize("style", STYLES)
def test_a_rotation_between_any_two_system_calls(tmp_path, monkeypatch, style):
    def interrupted(call):
        def wrapper(*arguments, **options):
            if turn.acquire(blocking=False):
                while rng.random() < pace:
                    next(steps, None)
                turn.release()
            return call(*arguments, **options)

        return wrapper

    turn, answered = threading.Lock(), 0
    for seed in range(150):
        rng, log = random.Random(seed), Log(tmp_path / str(seed), style)
        steps, pace = log.steps(2), rng.choice([0.05, 0.2, 0.5])
        with monkeypatch.context() as patch, suppress(BadInput):
            patch.setattr(time, "sleep", lambda _: None)
            for name in ("scandir", "stat", "open", "pread"):
                patch.setattr(os, name, interrupted(getattr(os, name)))
            listed = list_files([log.pattern], "/", LINES)
            assert listed["unreadable"] == []
            splits = ({"file": file, "start": 0, "end": file["size"]} for file in listed["files"])
            batches = [batch for split in splits for batch in SplitReader(split, LINES).batches()]
            log.check(list(itertools.chain(*batches)))
            answered += 1
        steps.close()
    assert answered > (140 if style == "rename" else 50)


@contextmanager
def rotating(log, rng):
    """Rotates the log three times, with seeded pauses that together last about as long as a job."""

    def rotate():
        for _ in log.steps(3):
            done.wait(rng.expovariate(1 / 0.01))

    done, thread = threading.Event(), threading.Thread(target=rotate)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("style", STYLES)
def test_run_and_sql_while_a_log_is_rotated(tmp_path, style):
    rng = random.Random(style)
    with sshmr.connect() as client:
        jobs = [
            lambda pattern: client.run(input=pattern, total_order=True, reducers=2).pairs,
            lambda pattern: client.sql(f"select line from read_lines('{pattern}')"),
        ]
        for number, job in enumerate(jobs * 3):
            log = Log(tmp_path / str(number), style)
            try:
                with rotating(log, rng):
                    rows = list(job(log.pattern))
            except SshmrError as error:
                assert style != "rename" and str(log.path) in str(error)
                rows = list(job(log.pattern))
            log.check([row[0] for row in rows])


@pytest.mark.parametrize("style", STYLES)
def test_grep_while_a_log_is_rotated(local, style):
    log, rng = Log(local.folder / "logs", style), random.Random(style)
    search = local.spawn("grep", "line", log.pattern)
    while search.poll() is None and log.kept < 40:
        with rotating(log, rng), suppress(subprocess.TimeoutExpired):
            search.wait(0.3)
    done = local.finish(search, status=None)
    if done.status == 3 and style != "rename":
        assert str(log.path) in done.stderr
    else:
        assert done.status == 0, done.stderr
        log.check([line.rpartition(":")[2] for line in done.lines])


def test_a_copy_counts_once_it_has_stayed_for_a_while(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(listing, "QUIET_SECONDS", 3600)
    copies = ["a-2026-03-01", "a.1", "a.gz"]
    for name in ["a", *copies]:
        (tmp_path / name).write_text("same\n")
    unreadable = list_files(["."], str(tmp_path), LINES)["unreadable"]
    assert [os.path.basename(entry["path"]) for entry in unreadable] == copies
    monkeypatch.setattr(listing, "QUIET_SECONDS", -1)
    assert len(list_files(["."], str(tmp_path), LINES)["files"]) == 4


def test_files_that_keep_arriving_do_not_hold_a_listing_up(tmp_path, monkeypatch):
    def scandir(folder, real=os.scandir):
        (tmp_path / f"new{len(os.listdir(tmp_path))}").touch()
        return real(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    listed = list_files(["."], str(tmp_path), LINES)
    assert (len(listed["files"]), listed["unreadable"]) == (3, [])
