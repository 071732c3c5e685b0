"""Turns projects, lock files and source packages into requirements that wheels can meet."""

import csv
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import msgspec
from uv import find_uv_bin

from sshmr.errors import UsageError
from sshmr.job.packages import MAY_BE_PATH, archives, settings, short_digest, without_secrets

Indexes = tuple[Sequence[str], dict[str, str]]
DEEPEST = 20  # requirements files within each other
_ABOUT_THE_PROJECT = "workspace package managed dev-dependencies default-groups build-backend"
_NOT_SOURCE = re.compile(r"\..*|__pycache__|build|dist|.*\.egg-info|.*venv|node_modules")
_SOURCE_URL = re.compile(r"git\+|://\S*\.(?:tar\.gz|tgz|zip)(?:[#?\s]|$)")


def read_project(path: Path) -> dict[str, Any]:
    """Returns the pyproject.toml of a folder, of a lock file, or at the path. It may be empty."""
    if path.is_dir() or path.name == "uv.lock":
        path = (path if path.is_dir() else path.parent) / "pyproject.toml"
    try:
        text = path.read_text("utf-8-sig") if path.name == "pyproject.toml" else ""
        return dict(msgspec.toml.decode(text))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def uv_settings(path: Path) -> tuple[dict[str, object], list[str]]:
    """Returns what a project's `tool.uv` says of resolving, and the folders that it depends on."""
    own = read_project(path).get("tool", {}).get("uv", {})
    root = path if path.is_dir() else path.parent
    found = (one for glob in own.get("workspace", {}).get("members", ()) for one in root.glob(glob))
    members = {read_project(one).get("project", {}).get("name"): one for one in found}
    folders = []
    for name, source in list(own.get("sources", {}).items()):
        if "path" in source or ("workspace" in source and name in members):
            folders.append(os.path.abspath(root / (source.get("path") or members[name])))
            del own["sources"][name]
    return {k: v for k, v in own.items() if v and k not in _ABOUT_THE_PROJECT.split()}, folders


def expand(text: str, base: Path, depth: int = 0) -> Iterator[str]:
    """Yields the requirements and wheels that the text stands for."""
    requirement, _, marker = (part.strip() for part in text.partition(" ;"))
    place, extras = re.fullmatch(r"(.*?)(\[[\w, -]*\])?", requirement, re.S).groups("")  # type: ignore[union-attr]
    path = base / os.path.expanduser(place)
    is_path = MAY_BE_PATH.search(place) and os.path.exists(path)
    project = read_project(path) if is_path else {}
    is_built = "build-system" in project or (path / "setup.py").is_file() if is_path else False
    if is_path and path.name == "uv.lock":
        options = "--frozen", "--no-hashes", "--no-dev", "--no-editable", f"--project={path.parent}"
        yield from _listed(_uv(path.name, "export", *options), path.parent, depth)
    elif project and not (is_built and path.is_dir()):
        fields = project.get("project", {})
        if "dependencies" in fields.get("dynamic", ()) or not fields:
            raise UsageError(f"{place} does not list its dependencies", next="give its folder")
        yield from fields.get("dependencies", ())
        for extra in re.findall(r"[\w-]+", extras):
            yield from fields["optional-dependencies"][extra]
    elif is_path and path.suffix in (".txt", ".in"):
        yield from _listed(path.read_text("utf-8-sig"), path.parent, depth)
    elif is_built or (is_path and path.suffix in (".gz", ".zip")) or _SOURCE_URL.search(place):
        wheel = build(os.path.abspath(path) if is_path else place)
        built = f"{wheel.name.partition('-')[0]}{extras} @ {wheel.as_uri()}"
        yield f"{built} ; {marker}" if marker else built
    else:
        yield os.path.abspath(path) if is_path else text


def _listed(content: str, base: Path, depth: int) -> Iterator[str]:
    """Reads a requirements file."""
    for line in re.sub(r"(?m)(^|\s)#.*", "", content.replace("\\\n", " ")).splitlines():
        line = re.sub(r"^(-[re]|--requirement|--editable)[ =]*|\s--hash[= ]\S+", "", line.strip())
        if line.startswith("-") or depth > DEEPEST:
            raise UsageError(
                f"sshmr cannot follow {shlex.split(line)[0]} in a requirements file",
                next="set indexes and constraints in uv's or pip's configuration",
            )
        yield from expand(line.strip(), base, depth + 1) if line.strip() else ()


def build(source: str, indexes: Indexes | None = None) -> Path:
    """Returns a wheel for this machine's Python, which is built unless the cache has it.

    `indexes` are uv's options and variables for where to look, if they are known already.
    """
    stamps: list[object] = [os.stat(source).st_mtime_ns] if os.path.isfile(source) else []
    for folder, inner, names in os.walk(source):
        inner[:] = sorted(name for name in inner if not _NOT_SOURCE.fullmatch(name))
        stamps += ((name, os.lstat(f"{folder}/{name}").st_mtime_ns) for name in sorted(names))
    for wheel in _place_for(source, stamps).glob("*.whl"):
        os.utime(wheel.parent)
        return wheel
    with TemporaryDirectory() as folder:
        options = "--no-deps", "--reinstall", "--python", sys.executable, "--target", folder
        _uv(source, "pip", "install", *options, "-r", "-", indexes=indexes)
        (info,) = Path(folder).glob("*.dist-info")
        # What a URL holds may change, so it is fetched each time, and known by its content.
        record, tag = (info / "RECORD").read_text(), wheel_tag((info / "WHEEL").read_text())
        if (wheel := _place_for(source, stamps or [record]) / f"{info.stem}-{tag}.whl").exists():
            return wheel
        with archives.writing(wheel) as file, ZipFile(file, "w", strict_timestamps=False) as zip_:
            for name, *_ in csv.reader(record.splitlines()):
                if not archives.INSTALLERS_OWN.fullmatch(name):
                    inside = re.sub("^bin/", f"{info.stem}.data/scripts/", name)
                    zip_.write(Path(folder, name), inside)
    return wheel


def wheel_tag(description: str) -> str:
    """Returns the end of a wheel's name, such as py2.py3-none-any, from its file WHEEL."""
    tags = re.findall(r"(?m)^Tag: *(\S+)-(\S+)-(\S+)", description) or [("py3", "none", "any")]
    return "-".join(".".join(sorted(set(part))) for part in zip(*tags, strict=True))


def _place_for(*key: object) -> Path:
    return archives.cache_folder() / f"built-{short_digest([*key, sys.version])}"


def _uv(subject: str, *arguments: str, indexes: Indexes | None = None) -> str:
    """The subject goes to stdin, since it may hold a password."""
    variables = {"UV_CONSTRAINT": "", **os.environ}
    options, variables = indexes or (settings.follow_pip(variables, set()), variables)
    variables = {name: text for name, text in variables.items() if name != "UV_CONSTRAINT"}
    command = [find_uv_bin(), *arguments, *options, "--color=never"]
    done = subprocess.run(command, input=subject, env=variables, capture_output=True, text=True)
    if done.returncode:
        said = without_secrets("\n".join(done.stderr.splitlines()[-20:]))
        raise UsageError(f"uv cannot use {without_secrets(subject)} on this machine", uv=said)
    return done.stdout
