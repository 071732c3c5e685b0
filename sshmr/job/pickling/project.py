"""The caller's files that travel with its code. `sshmr.worker.unpickling.project` uses them.

A package travels whole. A module that names `__file__` takes its folder along, and whatever the
code names in the folders above. A path into the project that the code holds takes along what it
leads to. Hidden files, the script itself and files that are named like secrets never travel.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from stat import S_ISDIR

from sshmr.job.packages.requirements import without_header_secrets, without_secrets
from sshmr.job.payload import reading
from sshmr.job.pickling.modules import read_module, script_path
from sshmr.job.pickling.reach import Reach
from sshmr.worker.unpickling.project import MAX_BYTES, MAX_FILES, ProjectLayout, machine, stamps

_LEFT_OUT = re.compile(
    r"\..*|__pycache__|node_modules|.*\.(env|pem|key|p12|pfx|ipynb|results)|id_(rsa|ecdsa|ed25519)"
    r"|(secrets?|credentials?|token|client_secret.*|service.account.*)(\.\w+)?"
    r"|pip\.conf|uv\.(toml|lock)|requirements.*\.txt",
    re.IGNORECASE,
)
_REQUIREMENT = re.compile(r"""[\w\]] ?@ ?[\w+]+://[^\s"'{\\]*""", re.ASCII)
_TOP_MARKS = ("pyproject.toml", "setup.py", ".git")

Files = dict[str, os.stat_result]  # by path, with their folders


class Project:
    def __init__(self, reach: Reach, given: Sequence[str]) -> None:
        """`given` is the job's `file=`. It travels even from a folder that is past the limit."""
        specs = reach.specs.items()
        places = {n: (s.origin, [*(s.submodule_search_locations or ())]) for n, s in specs}
        code = [file for file, _ in places.values() if file]
        packages = {folder for _, folders in places.values() for folder in folders}
        needed, held = _data_of(reach, code, packages)
        self.files: Files = {path: os.stat(path) for path in code if os.path.exists(path)}
        too_large: list[str] = []
        for group in map(sorted, (needed, set(held.values()) - needed)):
            found, named = _list(group), _list((f for f in given if _is_within(f, group)), None)
            if len(found) > MAX_FILES or sum(file.st_size for file in found.values()) > MAX_BYTES:
                found, too_large = {}, too_large + ([] if named else group)
            self.files |= found | named
        listing = sorted(
            (path, S_ISDIR(s.st_mode) or (s.st_size, s.st_ctime_ns))
            for path, s in self.files.items()
        )
        self.digest = hashlib.sha256(ascii(listing).encode()).hexdigest()
        self.has_extensions = any(path.endswith(".so") for path in code)
        loaded = [name for name in list(sys.modules) if name in places]
        imports = {name: sys.modules[name] in reach.attributes for name in loaded}
        imports = {
            name: used for name, used in imports.items() if used or name in reach.with_effects
        }
        samples = held and not code and (stamps([script_path()]) or stamps(held.values()))
        search_path = [os.path.abspath(path) for path in sys.path if self.files]
        self.layout = ProjectLayout(
            places, imports, samples or stamps(code), search_path, held, too_large, machine()
        )

    def write(self, path: Path) -> None:
        """Writes a zip archive, whose bytes depend on nothing but the files."""
        path.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "x") as archive:
            for name, status in sorted(self.files.items()):
                member = zipfile.ZipInfo(name[1:] + "/" * os.path.isdir(name))
                member.external_attr = status.st_mode << 16
                with reading():
                    content = b"" if member.is_dir() else Path(name).read_bytes()
                archive.writestr(member, _scrubbed(content) if name.endswith(".py") else content)


def _data_of(reach: Reach, code: list[str], packages: set[str]) -> tuple[set[str], dict[str, str]]:
    """What belongs with the modules, and what each path that the code holds leads to."""
    names = {file: read_module(file).mentions.names for file in (*code, script_path())}
    tops = set(chain(*map(_top_of, set(map(os.path.dirname, names)))))
    located = {file: os.path.dirname(file) for file in names if "__file__" in names[file]}
    tops |= {*packages, *located.values()}
    if script_path() not in reach.paths:  # no function of the script names it
        located.pop(script_path(), None)
    needed = {*packages, *located.values()}
    needed.update(*(_named_above(folder, tops, reach.words) for folder in located.values()))
    if any(name.endswith("metadata") for file in code for name in names[file]):
        needed.update(_editables_records())
    return needed, {
        path: target for path in reach.paths if (target := _target(path, tops))
    } | located


def _scrubbed(source: bytes) -> bytes:
    """Cuts the URLs of requirements down to their hosts, in a header and in `packages=`."""
    text = without_header_secrets(source).decode("latin-1")
    return _REQUIREMENT.sub(lambda found: without_secrets(found[0]), text).encode("latin-1")


def _top_of(folder: str) -> set[str]:
    """The top folder of the project, unless that holds much else, as a home does."""
    folders = Path(folder), *Path(folder).parents
    marked = (folder for folder in folders if any((folder / m).exists() for m in _TOP_MARKS))
    loose = next(folder for folder in folders if not (folder / "__init__.py").exists())
    for top in (next(marked, loose), loose):
        if not any(Path(wide).is_relative_to(top) for wide in (Path.home(), tempfile.gettempdir())):
            return {str(top), os.path.realpath(top)}
    return set()


def _target(path: str, tops: set[str]) -> str | None:
    """What a path into the project leads to. For a pattern, that is its folder."""
    if not _is_within(path, tops):
        return None
    start = re.split(r"[*?[{%]", path)[0]
    target = os.path.normpath(path if start == path else os.path.dirname(start))
    inner = min((os.path.relpath(target, top) for top in tops), key=len).split(os.sep)
    is_left_out = target == script_path() or any(map(_LEFT_OUT.fullmatch, set(inner) - {"."}))
    return target if os.path.exists(target) and not is_left_out else None


def _named_above(folder: str, tops: set[str], words: set[str]) -> Iterator[str]:
    for parent in Path(folder).parents:
        for name in words.intersection(os.listdir(parent)) if _is_within(str(parent), tops) else ():
            if not _LEFT_OUT.fullmatch(name):
                yield str(parent / name)


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def _editables_records() -> Iterator[str]:
    """From which `importlib.metadata` tells a package its own version."""
    for folder in map(Path, map(os.path.abspath, sys.path)):
        for origin in folder.glob("*.dist-info/direct_url.json"):
            if b'"editable"' in origin.read_bytes():
                yield from (str(origin.with_name(n)) for n in ("METADATA", "entry_points.txt"))


def _list(paths: Iterable[str], limit: int | None = MAX_FILES + 1) -> Files:
    return dict(islice(chain.from_iterable(map(_walk, paths)), limit))


def _walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):  # a broken link, or a folder that is not the caller's to read
        if os.path.isfile(path) and path != script_path():
            yield path, os.stat(path)
        elif not {"pyvenv.cfg", "conda-meta"}.intersection(names := os.listdir(path)):
            yield path, os.stat(path)
            for name in names:
                yield from () if _LEFT_OUT.fullmatch(name) else _walk(os.path.join(path, name))
