"""The caller's files that travel with its code. `sshmr.worker.unpickling.project` uses them.

A package travels whole. A module that names `__file__` takes its folder along, and whatever the
code names in the folders above. A path in the code or the items takes along what it leads to.
These are guesses, so the hosts are also told what stayed here, and refuse to do without it.
"""

import glob
import hashlib
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, filterfalse, islice
from pathlib import Path
from stat import S_ISDIR

from sshmr.job.inherited import MACHINES_OWN
from sshmr.job.packages.requirements import scrubbed
from sshmr.job.payload import reading
from sshmr.job.pickling.modules import read_module, script_path
from sshmr.job.pickling.reach import ARGV_READERS, PROCESS_STARTERS, Reach
from sshmr.worker.unpickling import paths
from sshmr.worker.unpickling.paths import LEFT_OUT, MAX_BYTES, MAX_FILES, TOO_MANY, is_within
from sshmr.worker.unpickling.project import MACHINE, stamps

_REQUIREMENT = re.compile(r"""[\w\]] ?@ ?[\w+]+://[^\s"'{\\]*""", re.ASCII)
_TOP_MARKS = ("pyproject.toml", "setup.py", ".git")

Files = dict[str, os.stat_result]  # by path, with their folders


class Project:
    def __init__(self, reach: Reach, given: Sequence[str]) -> None:
        """`given` is the job's `file=`. It travels even from a folder that is past the limit."""
        places = {}
        for name, spec in reach.specs.items():
            inner = list(map(os.path.abspath, spec.submodule_search_locations or ()))
            places[name] = spec.origin and os.path.abspath(spec.origin), inner
        self._reach, self._given, self._folder = reach, given, os.getcwd()
        self._code = code = [file for file, _ in places.values() if file]
        self._packages = {folder for _, folders in places.values() for folder in folders}
        sources = *code, script_path()
        folders = {self._folder, *map(os.path.dirname, sources)}
        self._located = [f for f in sources if "__file__" in read_module(f).mentions.names]
        self._tops = {*chain(*map(_top_of, folders)), *map(os.path.dirname, self._located)}
        self._tops |= self._packages
        self.has_extensions = any(path.endswith(".so") for path in code)
        loaded = [name for name in list(sys.modules) if name in places]
        used = {name: sys.modules[name] in reach.attributes for name in loaded}
        self.layout = paths.ProjectLayout(
            places,
            {name: used[name] for name in loaded if used[name] or name in reach.with_effects},
            stamps([*code, *sorted(folders)]),
            list(map(os.path.abspath, sys.path)),
            self._folder,
            sorted(self._tops),
            bool(given) and self._folder not in given,
            MACHINE,
            sys.argv[: None if reach.all_names & ARGV_READERS else 1],  # which may hold secrets
        )

    @cached_property
    def files(self) -> Files:
        """Each wanted file or folder travels whole, unless that would pass the limits."""
        files, size = _list(self._code), 0
        named = set(self._named())
        if self._reach.all_names & {"resolve", "realpath", "readlink"}:
            named |= set(map(os.path.realpath, named))
        for path in [*sorted(self._packages), *sorted(named, key=len)]:
            found = {} if path in files else _list([path], MAX_FILES + 1)
            more = sum(status.st_size for status in found.values())
            if len(files) + len(found) <= MAX_FILES and size + more <= MAX_BYTES:
                files |= found
                size += more
        for path in self._given:  # which is sent a second time only if its full path may be used
            is_plain = not (named or self._packages) and path.startswith(f"{self._folder}/")
            if is_within(path, self._tops) and not is_plain:
                files |= _list([path])
        return files

    @cached_property
    def digest(self) -> str:
        files = self.files.items()
        listing = [(p, S_ISDIR(s.st_mode) or (s.st_size, s.st_ctime_ns)) for p, s in files]
        return hashlib.sha256(ascii(sorted(listing)).encode()).hexdigest()

    def watch_data(self, is_local: bool) -> Callable[[], bool]:
        """Returns a test that no copied data file has changed, but for this process's output."""
        data = _list(self._given) | ({} if is_local else self.files)
        output = {status.st_ino for status in _list(["/dev/stdout", "/dev/stderr"]).values()}
        times = {
            p: s.st_ctime_ns for p, s in data.items() if s.st_ino not in output and p[-3:] != ".py"
        }
        return lambda: all(os.path.exists(p) and os.stat(p).st_ctime_ns == times[p] for p in times)

    def left_behind(self) -> dict[str, list[str]]:
        """What each folder of the copy lacks, other than the script and installed packages."""
        sent = {*self.files, self._folder, *self._tops}
        sent |= {str(above) for path in set(map(Path, sent)) for above in path.parents}
        lacking = {paths.VARIABLES: sorted(filterfalse(MACHINES_OWN.fullmatch, os.environ))}
        for folder in (path for path in sent if is_within(path, [self._folder, *self._tops])):
            with suppress(OSError):  # as for a file
                left = {os.path.join(folder, name) for name in os.listdir(folder)} - sent
                left -= {script_path(), sys.prefix, f"{folder}/__pycache__"}
                names = sorted(map(os.path.basename, left))
                if _is_wide(folder):  # where packages look for their own settings and caches
                    names = [name for name in names if not name.startswith(".")]
                lacking[folder] = names if len(names) <= MAX_FILES else [TOO_MANY]
        return lacking

    def _named(self) -> Iterator[str]:
        """What the modules keep beside them, and what each path in the code or items leads to."""
        texts, words = self._reach.texts | self._reach.strings, self._reach.words
        for file in self._located:
            if file != script_path() or file in texts:
                yield os.path.dirname(file)
                for above in (f for f in Path(file).parents if is_within(str(f), self._tops)):
                    texts |= {str(above / name) for name in words & _entries(above)}
        if self._reach.names & PROCESS_STARTERS:
            texts = texts.union(*(paths.words_of(text) for text in texts if len(text) < 4096))
        if any(name.endswith("metadata") for name in self._reach.all_names):
            yield from _editables_records()
        starts = {"", ".", "..", *_entries(self._folder)}
        starts -= {os.path.relpath(path, self._folder) for path in self._given}
        bases = {self._folder, *self._tops}
        for text in texts:
            if text.partition("/")[0] in starts and text.strip("./"):
                start = re.split(r"[*?[{%]", text)[0]  # a pattern takes its folder
                start = start if start == text else os.path.dirname(start)
                path = os.path.normpath(os.path.join(self._folder, start))
                inner = min((os.path.relpath(path, base) for base in bases), key=len).split("/")
                is_near = is_within(path, self._tops if text[0] == "/" else bases)
                if is_near and not any(map(LEFT_OUT.fullmatch, set(inner) - {".", ".."})):
                    begun = [] if os.path.exists(path) else glob.glob(f"{glob.escape(path)}*")
                    yield path  # or the start of one, as in f"data/s{n}.csv"
                    yield from (one for one in begun if not LEFT_OUT.fullmatch(Path(one).name))

    def write(self, path: Path) -> None:
        """Writes a zip archive, whose bytes depend on nothing but the files."""
        path.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "x") as archive:
            for name, status in sorted(self.files.items()):
                member = zipfile.ZipInfo(name[1:] + "/" * os.path.isdir(name))
                member.external_attr = status.st_mode << 16
                member.comment = b"%d" % status.st_mtime_ns
                with reading():
                    content = b"" if member.is_dir() else Path(name).read_bytes()
                if name.endswith(".py"):  # it may have URLs in a header and in `packages=`
                    content = scrubbed(scrubbed(content), _REQUIREMENT)
                archive.writestr(member, content)
            names = {str(p) for name in map(Path, self.files) for p in (name, *name.parents)}
            for link in sorted(filter(os.path.islink, names)):
                archive.writestr(zipfile.ZipInfo(paths.link_name(link)), os.readlink(link))


def _entries(folder: str | Path) -> set[str]:
    return set(os.listdir(folder) if os.access(folder, os.R_OK) else ())


def _top_of(folder: str) -> set[str]:
    """The top folder of the project. Without a mark, as for `scripts/`, it is the one above."""
    folders = Path(folder), *Path(folder).parents
    marked = (folder for folder in folders if any(os.path.exists(folder / m) for m in _TOP_MARKS))
    loose = next(folder for folder in folders if not os.path.exists(folder / "__init__.py"))
    for top in map(str, (next(marked, loose.parent), loose)):
        if not _is_wide(top):
            return {top, os.path.realpath(top)}
    return set()


def _is_wide(folder: str) -> bool:
    """Whether it holds much besides a project, as a home does."""
    return any(Path(wide).is_relative_to(folder) for wide in (Path.home(), tempfile.gettempdir()))


def _editables_records() -> Iterator[str]:
    """From which `importlib.metadata` tells a package its own version."""
    for folder in map(Path, map(os.path.abspath, sys.path)):
        for origin in folder.glob("*.dist-info/direct_url.json"):
            if b'"editable"' in origin.read_bytes():
                yield from (str(origin.with_name(n)) for n in ("METADATA", "entry_points.txt"))


def _list(tops: Iterable[str], limit: int | None = None) -> Files:
    return dict(islice(chain.from_iterable(map(_walk, tops)), limit))


def _walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):  # a broken link, or a folder that is not the caller's to read
        if os.path.isfile(path) and path != script_path():
            yield path, os.stat(path)
            yield from _walk(f"{path}-wal")  # SQLite's latest rows
        elif not {"pyvenv.cfg", "conda-meta"}.intersection(names := os.listdir(path)):
            yield path, os.stat(path)
            for name in names:
                yield from () if LEFT_OUT.fullmatch(name) else _walk(os.path.join(path, name))
