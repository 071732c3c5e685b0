"""A job's record on the coordinator: what was asked, planned, decided and seen.

job.json      the format version, the options and the hosts
cluster.json  the hosts, where a later command gave new ways to reach them
packages.json the packages that were chosen for each platform
plan.json     the input as it was frozen
parents.json  the folders that were made to hold the output
journal       the scheduler's facts, one a line, each behind a checksum
history       every attempt, copy and lost host, for `sshmr logs` and the report
manifest.json the receipt, from just before the result is published; gzipped if it is long
status.json   how the last run ended
"""

import dataclasses
import fcntl
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from random import SystemRandom
from typing import IO, Any, Literal, TypeVar, cast

import msgspec
import platformdirs
from msgspec.structs import replace

from sshmr.errors import JobFailed, UsageError, os_errors_as
from sshmr.inventory import Cluster, Host, local_cluster
from sshmr.job.options import Job
from sshmr.job.packages import without_secrets
from sshmr.job.plan import HERE, FileTable, Plan
from sshmr.scheduler.messages import Fact
from sshmr.store.history import HistoryEvent, event_from
from sshmr.store.manifest import Manifest

T = TypeVar("T")
FORMAT = 2
PLAIN_INPUTS = 10_000
KEPT_SECONDS = 30 * 24 * 3600
_UNLISTED_MARK = "check0"  # no job's id has a 0 after its date
_pruned: dict[Path, float] = {}

JobState = Literal["running", "done", "partial", "failed", "interrupted", "stopped", "detached"]


class JobRequest(msgspec.Struct, frozen=True):
    format: int
    started: float
    job: Job
    cluster: Cluster
    code: str  # the digest of the job file and the shipped files
    inherited: dict[str, str] | None = None  # digests, where tasks run on this machine
    forgotten: tuple[str, ...] = ()  # the names in `job.env`, once their values have been removed

    @property
    def workers(self) -> tuple[Host, ...]:
        """The hosts, and this machine where it may compute a query for some of them."""
        hosts = self.cluster.hosts
        if self.job.query and not all(host.is_local for host in hosts):
            return *hosts, dataclasses.replace(local_cluster().hosts[0], name=HERE)
        return hosts

    def without_urls(self) -> "JobRequest":
        """As it is stored, since the URL of a package or an index may hold a password."""
        packages = tuple(map(without_secrets, self.job.packages))
        table = without_secrets(self.job.uv_table)
        return replace(self, job=replace(self.job, packages=packages, uv_table=table))


class Status(msgspec.Struct, frozen=True):
    state: JobState
    ended: float | None = None
    error: str | None = None
    resumable: bool = False
    unclean: tuple[str, ...] = ()  # hosts that may still hold the job's folder
    cached: bool = False  # from earlier releases, which kept no notes: the hosts may hold one

    @property
    def has_leftovers(self) -> bool:
        return self.resumable or self.cached or bool(self.unclean)


def jobs_folder() -> Path:
    # platformdirs would ignore the variable on macOS.
    home = os.environ.get("XDG_STATE_HOME") or platformdirs.user_state_dir()
    return Path(home, "sshmr", "jobs").absolute()


def encode(value: object) -> bytes:
    # json, and not msgspec, because file names may hold bytes that are no UTF-8.
    fields = partial(msgspec.to_builtins, str_keys=True, enc_hook=FileTable.stored)
    return json.dumps(value, separators=(",", ":"), default=fields).encode()


def in_pieces(manifest: Manifest, indent: int | None = None) -> Iterator[bytes]:
    """Its JSON, without ever holding all of that for a long list of inputs."""
    pieces = json.JSONEncoder(indent=indent).iterencode(manifest)
    while piece := "".join(islice(pieces, 10_000)):
        yield piece.encode()
    yield b"\n"


def _gzipped(pieces: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=31)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()


def write_whole(path: Path, content: bytes | Iterable[bytes], durably: bool = True) -> None:
    with open(draft := path.with_name(path.name + ".draft"), "wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        if durably:
            os.fsync(file.fileno())
    draft.rename(path)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # some network file systems refuse
        os.fsync(folder)
    os.close(folder)


class JobRecord:
    _journal: IO[bytes]
    _history: IO[bytes]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = folder.name
        self.is_listed = _UNLISTED_MARK not in self.id
        self.durable = True  # a job that cannot be resumed need not survive a power cut
        self._unwritten = bytearray()  # facts

    @classmethod
    def create(cls, listed: bool = True) -> "JobRecord":
        """Unless it is `listed`, only `sshmr clean` finds it, as for a check or scattered data."""
        fix = "set XDG_STATE_HOME to a folder that you can write to"
        with os_errors_as(UsageError, f"cannot keep the job's record in {jobs_folder()}", next=fix):
            jobs_folder().mkdir(0o700, parents=True, exist_ok=True)
            while True:
                letters = SystemRandom().choices("abcdefghjkmnpqrstuvwxyz23456789", k=6)
                suffix = ("" if listed else _UNLISTED_MARK) + "".join(letters)
                with suppress(FileExistsError):
                    (folder := jobs_folder() / f"{time.strftime('%Y%m%d')}-{suffix}").mkdir(0o700)
                    return cls(folder)

    @classmethod
    def all(cls, unlisted: bool = False) -> list["JobRecord"]:
        """Newest first."""
        times = {}
        for path in jobs_folder().glob("*/job.json"):
            with suppress(FileNotFoundError):
                if unlisted or _UNLISTED_MARK not in path.parent.name:
                    times[path.parent] = path.stat().st_mtime_ns
        return [cls(folder) for folder in sorted(times, key=times.__getitem__, reverse=True)]

    @classmethod
    def find(cls, job_id: str | None) -> "JobRecord":
        """The job with this id, or the latest."""
        for record in cls.all(unlisted=job_id is not None):
            if job_id in (None, record.id):
                return record
        if job_id is None:
            raise UsageError("no job has been run yet")
        raise UsageError(f"there is no job {job_id}", next="sshmr jobs lists them")

    @classmethod
    def remove_old(cls) -> None:
        """A process with many jobs does so once an hour, since it looks at every record."""
        if time.time() - _pruned.get(jobs_folder(), 0) < 3600:
            return
        _pruned[jobs_folder()] = time.time()
        for folder in jobs_folder().iterdir():
            with suppress(OSError, UsageError):
                record = cls(folder)
                if time.time() - folder.stat().st_mtime < KEPT_SECONDS or record.is_running():
                    continue
                # Without a request, it was killed while it read stdin.
                if not ((folder / "job.json").exists() and record.last_status().has_leftovers):
                    record.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def staging_folder(self) -> Path:
        """Where the parts wait: beside the output, so that a rename can publish them."""
        output = self.request.job.output
        return Path(output).with_name(f".sshmr-{self.id}") if output else self.folder / "parts"

    @property
    def files_folder(self) -> Path:
        """Where tasks' own files wait: apart, so that a publishing cut short can be done again."""
        return self.staging_folder.with_name(f".sshmr-{self.id}-files")

    def remove_staging(self) -> None:
        """Removes those two, and the folders that were made for them unless they hold more."""
        for folder in (self.staging_folder, self.files_folder):
            shutil.rmtree(folder, ignore_errors=True)
        for parent in (self.load("parents", dict) or {}).get("made", ()):
            with suppress(OSError):
                os.rmdir(parent)

    def remove_data(self) -> None:
        """Removes all that only a resume would need."""
        self.remove_staging()
        shutil.rmtree(self.folder / "input", ignore_errors=True)
        (self.folder / "stdin").unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out a second coordinator, and opens the record for writing."""
        with ExitStack() as stack:
            lock = stack.enter_context(open(self.folder / "lock", "ab"))
            if not _try_lock(lock, fcntl.LOCK_EX, tries=11):  # `sshmr jobs` holds it for an instant
                raise UsageError(f"the job {self.id} is still running", next="wait, or stop it")
            self._journal = stack.enter_context(open(self.folder / "journal", "ab", buffering=0))
            self._history = stack.enter_context(open(self.folder / "history", "ab", buffering=0))
            yield

    def is_running(self) -> bool:
        with suppress(FileNotFoundError), open(self.folder / "lock", "rb") as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
        return False

    def writing(self) -> AbstractContextManager[None]:
        """Explains a failure to write to the record's folder."""
        details = {"folder": str(self.folder), "next": "free some space there"}
        return os_errors_as(JobFailed, "cannot write the job's record", **details)

    def save(self, name: str, value: object) -> None:
        if isinstance(value, JobRequest):
            value = value.without_urls()
        is_long = isinstance(value, dict) and len(value.get("inputs", ())) > PLAIN_INPUTS
        content = _gzipped(in_pieces(cast(Manifest, value))) if is_long else encode(value)
        with self.writing():
            write_whole(self.folder / f"{name}.json", content, self.durable)
            if self.durable:
                sync_folder(self.folder)  # or a power cut could keep the journal and lose its plan
        if isinstance(value, Status) and not (value.resumable or value.state == "running"):
            # `sshmr rerun` needs the secrets for the tasks of a job that failed on its hosts.
            has_tasks = value.state == "failed" and (self.folder / "plan.json").exists()
            if not (has_tasks and self.request.cluster.hosts and not self.request.job.in_memory):
                self.forget_secrets()

    def forget_secrets(self) -> None:
        """Removes the values of --env, and any URL that an earlier release has kept."""
        if (stored := self.load("job", JobRequest)) is None:
            return
        names = (*stored.forgotten, *stored.job.env)
        bare = replace(stored, job=replace(stored.job, env={}), forgotten=names).without_urls()
        if bare != stored:
            before = (path := self.folder / "job.json").stat()
            self.save("job", bare)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # which orders the jobs

    def withdraw_manifest(self) -> None:
        with self.writing(), suppress(FileNotFoundError):
            (self.folder / "manifest.json").unlink()
            sync_folder(self.folder)

    def load(self, name: str, kind: type[T]) -> T | None:
        path = self.folder / f"{name}.json"
        try:
            stored = path.read_bytes()
            content = json.loads(zlib.decompress(stored, 31) if stored[:1] == b"\x1f" else stored)
            if content.get("format", FORMAT) > FORMAT:
                raise UsageError(f"the job {self.id} was run by a newer sshmr", next="upgrade")
            if kind is Plan:  # whose files are many, and lack fields on Spark and in format 1
                plan: Any = msgspec.convert({**content, "files": []}, Plan, str_keys=True)
                return cast(T, replace(plan, files=FileTable.from_stored(content["files"])))
            return msgspec.convert(content, kind, str_keys=True)
        except FileNotFoundError:
            return None
        except (ValueError, AttributeError, TypeError, zlib.error) as error:
            raise UsageError(f"the job's record is damaged: {error}", file=str(path)) from None

    @cached_property
    def request(self) -> "JobRequest":
        request = self.load("job", JobRequest)
        assert request
        return replace(request, cluster=self.load("cluster", Cluster) or request.cluster)

    def change_cluster(self, cluster: Cluster) -> None:
        self.save("cluster", cluster)  # not in job.json, whose time orders the jobs
        self.request = replace(self.request, cluster=cluster)

    def plan(self) -> Plan | None:
        return self.load("plan", Plan)

    def manifest(self) -> Manifest | None:
        return cast("Manifest | None", self.load("manifest", dict))  # unchecked, as it may be long

    def status(self) -> Status:
        return Status("running") if self.is_running() else self.last_status()

    def last_status(self) -> Status:
        """How the last run ended, for a caller who knows that none is going on."""
        status = self.load("status", Status)
        if status and status.state != "running":
            return status
        hosts = tuple(host.name for host in self.request.workers)
        job = self.request.job
        # Only the front end that started it knows how to plan another kind of program.
        has_plan = job.program == "steps" or (self.folder / "plan.json").exists()
        resumable = bool(hosts) and job.resumable and has_plan  # Spark's have no hosts
        cached = job.incremental or bool(job.packages)
        state: JobState = "detached" if job.detach else "interrupted"
        return Status(state, resumable=resumable, unclean=hosts, cached=cached)

    def write(self, fact: Fact) -> None:
        text = encode(fact)
        self._unwritten += b"%08x %b\n" % (zlib.crc32(text), text)

    def flush(self, durably: bool = False) -> None:
        with self.writing():
            while self._unwritten:
                del self._unwritten[: self._journal.write(self._unwritten)]
            if durably and self.durable:
                os.fsync(self._journal.fileno())

    def facts(self, repair: bool = False) -> list[Fact]:
        """Any prefix is a valid past, so reading stops at a torn line. `repair` cuts it off."""
        facts: list[Fact] = []
        intact = 0
        with suppress(FileNotFoundError), open(self.folder / "journal", "rb") as journal:
            for line in journal:
                text = line[9:-1]
                if line != b"%08x %b\n" % (zlib.crc32(text), text):
                    break
                facts.append(msgspec.convert(json.loads(text), Fact, str_keys=True))
                intact += len(line)
        if repair:
            self._journal.truncate(intact)
        return facts

    def remember(self, event: HistoryEvent) -> None:
        with suppress(OSError):  # no answer depends on it, and the journal reports a full disk
            self._history.write(b"\n" + encode(event))

    def history(self) -> Iterator[HistoryEvent]:
        with suppress(FileNotFoundError), open(self.folder / "history", "rb") as history:
            for line in history:
                with suppress(ValueError):  # torn by a crash
                    yield event_from(json.loads(line))


def _try_lock(file: IO[bytes], kind: int, tries: int = 1) -> bool:
    for earlier in range(tries):
        time.sleep(0.02 if earlier else 0)
        with suppress(BlockingIOError):
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            return True
    return False
