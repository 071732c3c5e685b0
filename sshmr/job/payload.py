"""What tasks get from this machine: the files that a job ships, and what local ones inherit."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.job.options import Job
from sshmr.job.packages.requirements import without_header_secrets
from sshmr.worker.spec import PICKLED_STEPS

# These variables describe a machine or a login, and not the work.
MACHINES_OWN = re.compile(
    r"_|(.*_)?(HOME|DISPLAY|PROXY|VISIBLE_DEVICES|NUM_THREADS)|(.*LIBRARY_|PYTHON|MAN)?PATH|(OLD)?PWD"
    r"|USER(NAME)?|LOGNAME|HOST(NAME)?|TE?MP(DIR)?|SHELL|SHLVL|TERM|COLUMNS|LINES|LANG|VIRTUAL_ENV"
    r"|(LC|XDG|SSH|CONDA|SLURM|PBS|LD|SSHMR|mapreduce)_.*|.*_proxy"
)
_PROGRAM = re.compile(r".*\.(\w*sh|awk|sed|py|pl|rb|jq|js|R)")
_VARIABLE = re.compile(r'(?:\$ENV[{.]|\$\{?|ENVIRON\[")(\w+)\b(?!:?\?)')
_PATH = re.compile(r"""(?<!test )(?<!\[ )(-f *)?(?:"([~/$][^"]*)"|'(/[^']*)'|([~/$][\w./{}-]+))""")


class ShippedFile(NamedTuple):
    name: str  # in the task's folder
    size: int
    executable: bool
    path: str


class Payload:
    def __init__(self, job: Job) -> None:
        roots: dict[str, str] = {}
        logs = filter(os.path.isfile, (f"{path}-wal" for path in job.file))  # SQLite's latest rows
        paths = filter(None, (job.script, *job.file, *logs))
        for name, path in [*((os.path.basename(p), p) for p in paths), *job.named_files.items()]:
            if roots.setdefault(name, path) != path:
                raise UsageError(
                    f"two shipped files are named {name}",
                    next="rename one, or ship the folders that hold them",
                )
        text = command_text(job)  # which may name a file by the path that was given for it
        for name, path in ((os.path.relpath(path, job.directory), path) for path in job.file):
            if name in text and name.partition("/")[0] not in (".", "..", *roots):
                roots[name] = path
        with reading():
            self.files = [file for name, path in roots.items() for file in _walk(name, path, ())]
        self._script: bytes | None = None
        digest = hashlib.sha256(repr([file[:3] for file in self.files]).encode())
        rest = hashlib.sha256()  # the files after the first, which a client's jobs may share
        for file in self.files:
            for chunk in self.chunks([file]):
                digest.update(chunk)
                rest.update(chunk if job.file and file is not self.files[0] else b"")
        self.digest, self.rest_digest = digest.hexdigest(), rest.hexdigest()
        self.rest_size = sum(file.size for file in self.files[1:])
        if job.script and os.path.basename(job.script) != PICKLED_STEPS:
            with reading():
                self._script = without_header_secrets(_checked_script(job.script))
            self.files[0] = self.files[0]._replace(size=len(self._script))

    @cached_property
    def content(self) -> bytes:
        """Read once for all hosts, where it is small."""
        return b"".join(self.chunks())

    def write_rest(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.chunks(self.files[1:]))

    def chunks(self, files: Sequence[ShippedFile] = ()) -> Iterator[bytes]:
        for file in files or self.files:
            if self._script is not None and file is self.files[0]:
                yield self._script
                continue
            left = file.size
            with reading(), open(file.path, "rb") as content:
                while chunk := content.read(1 << 18):
                    left -= len(chunk)
                    yield chunk
            if left:
                raise UsageError(f"{file.path} changed while it was being shipped")


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename or 'a shipped file'}: {error.strerror}",
            next="the job file and shipped files are paths on this machine",
        ) from None


def _walk(name: str, path: str, above: tuple[str, ...]) -> Iterator[ShippedFile]:
    if os.path.isdir(path):
        if (real := os.path.realpath(path)) in above:
            raise UsageError(f"{path} is a link to a folder that holds it")
        for child in sorted(set(os.listdir(path)) - {"__pycache__", ".git"}):
            if not child.startswith(".sshmr-"):  # a result in the making would stop a resume
                yield from _walk(f"{name}/{child}", os.path.join(path, child), (*above, real))
        return
    size = os.path.getsize(path)
    if not os.path.isfile(path):
        raise UsageError(f"{path} is neither a file nor a folder, so it cannot be shipped")
    with open(path, "rb") as content:
        is_script = content.read(2) == b"#!"
    yield ShippedFile(name, size, is_script or os.access(path, os.X_OK), path)


def _checked_script(path: str) -> bytes:
    with open(path, "rb") as script:
        try:
            compile(content := script.read(), path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            line = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
            raise UsageError(
                f"the job file does not compile: {error.args[0]}",
                file=path + line,
                code=(getattr(error, "text", None) or "").strip(),
                next="fix it, or give a program in another language as --mapper with --file",
            ) from None
    return content


def command_text(job: Job) -> str:
    """The job's commands, and the scripts that it ships for them."""
    commands = " ".join(filter(None, (job.mapper, job.combiner, job.reducer)))
    return commands and f"{commands} {scripts_text(job.file)}"


def scripts_text(paths: Iterable[str]) -> str:
    scripts = map(os.path.abspath, filter(_PROGRAM.fullmatch, paths))
    return os.fsdecode(b" ".join(map(_content, scripts)))


def check_exports(job: Job) -> None:
    """Refuses a variable of the caller's shell, for which a host would put nothing."""
    for name in _VARIABLE.findall(text := command_text(job)):
        is_set = name in job.env or MACHINES_OWN.fullmatch(name) or re.search(rf"\b{name}=", text)
        if name in os.environ and not is_set:
            raise UsageError(
                f"a command uses ${name}, which is set here and does not travel to the hosts",
                next=f'add --env {name}="${name}", or write ${{{name}?}} for a host\'s own value',
            )


def inherited_digests(job: Job, salt: str) -> dict[str, str]:
    """Digests of the programs that the commands name by path, and of the variables in any of it.

    Tasks on this machine take those unasked, and a resume needs them unchanged.
    """
    text, found = f"{job.mapper} {job.combiner} {job.reducer}", {}
    for flag, *spellings in _PATH.findall(text):
        path = os.path.expanduser(os.path.expandvars("".join(spellings)))
        is_program = flag or _PROGRAM.fullmatch(path) or os.access(path, os.X_OK)  # and no log
        if is_program and (content := _content(path)):
            found[path] = content
    shipped = map(_content, filter(_PROGRAM.fullmatch, (job.script or "", *job.file)))
    scripts = (script for script in (*found.values(), *shipped) if b"\0" not in script)
    for word in os.environb.keys() & re.findall(rb"\w+", b" ".join([os.fsencode(text), *scripts])):
        if (name := word.decode()) not in job.env and not MACHINES_OWN.fullmatch(name):
            found[f"${name}"] = os.environb[word]
    return {name: hashlib.sha256(salt.encode() + found[name]).hexdigest() for name in found}


def _content(path: str) -> bytes:
    is_readable = os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.R_OK)
    return Path(path).read_bytes() if is_readable else b""
