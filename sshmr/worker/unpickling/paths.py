"""Leads a task's paths to the caller's files, and refuses to miss one that did not travel.

No value is rewritten, so paths compare and return as they do for the caller. Only the file
functions, which `patching` replaces, learn where a file really is:

- A relative path leads into the task's own folder, and else into the caller's current one.
- A path in the project leads into the copy, and else to the host's own file.
- A write is never led anywhere.
- The job's own code is told that the current folder is the caller's.

The job lists what each folder of the copy lacks, so the host can tell a file that stayed with the
caller from one that does not exist.
"""

from __future__ import annotations

import fnmatch
import glob
import hashlib
import os
import re
import shutil
from os.path import exists
from typing import Iterable, Mapping, NamedTuple, Sequence

from sshmr.worker.errors import Refusal
from sshmr.worker.task.output_files import lent

LeftBehind = Mapping[str, Sequence[str]]  # the names that did not travel, by their folder
MAX_BYTES, MAX_FILES, SMALL_BYTES = 256 << 20, 10_000, 16 << 20
TOO_MANY = "/"  # stands for the names of a folder that has more than MAX_FILES
VARIABLES = "/.variables"  # as a folder, it has the names of the caller's environment
PROGRAM = re.compile(r".*\.(\w*sh|awk|sed|py|pl|rb|jq|js|R)")
_WORD = re.compile(r"(?<![\w./$*-])[\w./*][\w./*+-]*")
_JOB_ID, _WORK = "mapreduce_job_id", "mapreduce_job_local_dir"
_COMMAND = r"(?:^|[;&|(]|sh -c) *(?:/\S*/)?"
_GIT = re.compile(_COMMAND + r"git (?!clone|init|ls-remote|-*version|-C)")
_LISTS_HERE = re.compile(
    _COMMAND + r"((ls|du|tree)( -\S+)* *($|[;&|)])|(ls|du|find|grep|rg|zip)\b[^;&|]* \./?( |$))"
)
# These travel only by `file=`, and a listing does without them.
LEFT_OUT = re.compile(
    r"\..*|__pycache__|node_modules|.*\.(env|pem|key|p12|pfx|ipynb|results)|id_(rsa|ecdsa|ed25519)"
    r"|(secrets?|credentials?|token|client_secret.*|service.account.*)(\.\w+)?"
    r"|pip\.conf|uv\.(toml|lock)|requirements.*\.txt",
    re.IGNORECASE,
)
read_at: dict[str, int] = {}  # for each file, its time of change when it was last read


def is_within(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def link_name(path: str) -> str:
    """The copy has a link's contents at its path, and the link itself under this name."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def words_of(command: str) -> set[str]:
    """The possible paths in a command, and in the scripts that it names."""
    words = {word for word in (command, *_WORD.findall(command)) if re.search(r"\w", word)}
    for script in filter(os.path.isfile, list(filter(PROGRAM.fullmatch, words))):
        with open(script, errors="ignore") as file:
            words.update(w for w in _WORD.findall(file.read()) if re.search(r"\w[./*]+\w", w))
    return words


class ProjectLayout(NamedTuple):
    """All its paths are the caller's."""

    modules: dict[str, tuple[str | None, list[str]]]  # each one's file, and a package's folders
    imports: dict[str, bool]  # those that the caller has loaded, and whether the job needs each
    stamps: dict[str, str]  # by which a host tells whether it sees the very same files and folders
    search_path: list[str]
    folder: str  # the current one
    tops: list[str]  # of the project
    has_side_files: bool  # from file=
    machine: str
    argv: list[str]


class CallersFiles:
    """The caller's files as one job's tasks see them. It is made in a task's folder."""

    def __init__(self, layout: ProjectLayout, root: str, left_behind: LeftBehind) -> None:
        """`root` is the copy's, if there is one."""
        self._folder, self._tops, self._root = layout.folder, layout.tops, root
        self.left_behind, self._has_side_files = left_behind, layout.has_side_files
        self.modules, self._has_told_folder = layout.modules, False
        self._job = os.path.abspath("../../..")
        self._near = *self._tops, self._job
        self._task = re.compile(rf"{re.escape(self._job)}/tasks/[^/]+(?=/(?!tmp|scratch|output)|$)")
        self._job_id = os.getenv(_JOB_ID)  # a process may stay for other jobs
        self.miss: Refusal | None = None  # kept, since the job's code may swallow it

    def concerns(self, path: str) -> bool:
        """A quick test, which most absolute paths fail on this machine."""
        is_near = path[:1] != "/" or path.startswith(self._near) or path.endswith(".py")
        return bool(path and (is_near or self._root)) and os.getenv(_JOB_ID) == self._job_id

    def current_folder(self) -> str:
        """As the caller names it."""
        self._has_told_folder = True
        return self._places(".")[0] or os.getcwd()

    def to_link(self, path: str) -> str | None:
        link = f"{self._root}/{link_name(self._places(path)[0])}"
        return link if self._root and os.path.islink(link) else None

    def in_task(self, path: str, is_entered: bool) -> str:
        """Leads a path made from `current_folder` back to what the task itself has there."""
        own = os.getenv(_WORK, "") + path[len(self._folder) :]
        if not (self._has_told_folder and is_within(path, [self._folder]) and exists(own)):
            return path
        is_own = os.path.islink(own) or (os.path.isfile(own) and not exists(self._root + path))
        return own if is_entered or is_own else path

    def check_variable(self, name: str) -> None:
        """For one that the host lacks."""
        if name in self.left_behind.get(VARIABLES, ()):
            self._stop(
                f"reads the variable {name}, which did not travel to the hosts",
                next=f"pass env={{{name!r}: os.environ[{name!r}]}}",
            )

    def check_command(self, command: str, folder: str) -> None:
        """Refuses one that would take the task's folder, or the copy, for the project."""
        is_top = os.path.realpath(folder) == os.path.realpath(os.getenv(_WORK, "/"))
        is_copy = self._root and is_within(folder, [self._root])
        if _GIT.search(command) and (is_top or is_copy) and not exists(f"{folder}/.git"):
            self._stop("runs git, and a task has no repository", next="run it before the job")
        if _LISTS_HERE.search(command) and is_top and not self._has_side_files:
            self._stop(
                f"runs {command!r}, which would list the task's folder and not yours",
                next="name the files or a subfolder, or give the command a temporary cwd=",
            )

    def note_read(self, path: str) -> None:
        """For a checkpoint, which depends on any code and on the files of the project."""
        folders = (self._root + folder for folder in (self._folder, *self._tops))
        if (path.endswith(".py") or is_within(path, folders)) and os.path.isfile(path):
            read_at[os.path.abspath(path)] = os.stat(path).st_mtime_ns

    def to_read(self, path: str, is_guarded: bool) -> str:
        name, places = self._places(path)
        if name and not places and is_guarded and self._root:
            while not exists(self._root + os.path.dirname(name)):
                name = os.path.dirname(name)
            lacking = self.left_behind.get(os.path.dirname(name), ())
            last = re.sub("[?[]", r"[\g<0>]", os.path.basename(name))  # a command may have a *
            if TOO_MANY in lacking or fnmatch.filter(lacking, last):
                self._refuse(f"looks for {name}, which")
        return places[0] if places else path

    def to_list(self, path: str, is_guarded: bool) -> dict[str, str] | None:
        """The folder in which each entry really is, by name. None where that is the plain one."""
        name, places = self._places(path)
        if not places or (self._has_side_files and name == self._folder and places[0] == path):
            self.to_read(path, is_guarded)
            return None
        lacking = set(self.left_behind.get(name, ()) if self._root else ())
        entries = {entry: place for place in places[::-1] for entry in os.listdir(place)}
        if places[0] != path:  # a host's own version of the folder only fills the gaps
            entries = {e: at for e, at in entries.items() if at == places[0] or e in lacking}
        for entry in sorted(lacking - entries.keys()) if is_guarded else ():
            if not LEFT_OUT.fullmatch(entry):
                self._refuse(f"lists {name}, where {entry}")
        return entries

    def to_write(self, path: str) -> str:
        """Makes the folders that the task has only seen among the caller's."""
        name, full = self._places(path)[0], os.path.abspath(path)
        twin, folder = self._root + name, os.path.dirname(full)
        is_borrowed = name and not exists(folder) and exists(os.path.dirname(twin))
        if self._task.match(full):
            if is_borrowed:
                os.makedirs(folder, exist_ok=True)
        elif self._root and name and (is_borrowed or twin == full or os.path.isfile(twin)):
            raise PermissionError(
                f"this host has only a copy of {name}, which is discarded: "
                "return the contents, or write to a path outside the project"
            )
        return path

    def lend(self, word: str) -> None:
        """Copies what the pattern names into the task's folder, or links to a large file."""
        if word.startswith("/") or not self._task.match(os.getcwd()):
            return
        place = self.to_read(word, True)
        if not self._task.match(os.path.abspath(word)):
            if place != word:
                self._stop(f"gives a command {word}, outside its task", next="use its full path")
            return
        here = self._root + self._places(".")[0]
        for source in glob.glob(f"{glob.escape(here)}/{word}"):
            if os.path.isdir(source):
                os.makedirs(path := os.path.relpath(source, here), exist_ok=True)
                for name in self.to_list(path, True) or ():
                    self.lend(glob.escape(f"{path}/{name}"))
            elif os.path.isfile(source) and not exists(path := os.path.relpath(source, here)):
                is_small = os.path.getsize(source) <= SMALL_BYTES
                (shutil.copy2 if is_small else os.symlink)(source, self.to_write(path))
                lent.add((os.lstat(path).st_ino, os.lstat(path).st_mtime_ns))
                self.note_read(source)

    def _places(self, path: str) -> tuple[str, list[str]]:
        """The caller's name for the path, if it has one, and where it exists here, best first."""
        name = os.path.abspath(path)
        if task := self._task.match(name if os.path.isabs(path) else os.getcwd()):
            inner = os.path.relpath(name, f"{task[0]}/work")
            if os.path.islink(f"{task[0]}/work/{inner.partition('/')[0]}"):  # from file=
                return "", []
            name, is_own = os.path.normpath(f"{self._folder}/{inner}"), not path.startswith("..")
        elif self._root and is_within(name, [self._root]):
            name, is_own = name[len(self._root) :], False
        elif not self._root or is_within(name, [self._job]):
            return "", []
        else:
            is_own = not is_within(name, self._tops)
        twin = self._root + name + "/" * path.endswith("/")
        places = list(filter(exists, (path, twin) if is_own else (twin, path)))
        return name if task or not is_own else "", places

    def _refuse(self, what: str) -> None:
        self._stop(
            f"{what} did not travel to the hosts",
            cause="only what the code or the items name travels, less hidden files and secrets, "
            f"up to {MAX_BYTES >> 20} MiB and {MAX_FILES:,} files",
            next="name each file or folder that the tasks need with file=",
        )

    def _stop(self, what: str, **details: str) -> None:
        self.miss = Refusal(f"the job's code {what}", **details)
        raise self.miss
