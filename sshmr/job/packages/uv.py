"""Runs uv, which chooses versions and fetches wheels for a Python that need not be installed.

Requirements and settings reach it in files and variables. They may hold passwords, and `ps` shows
a command's arguments to every user.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import Distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from uv import find_uv_bin

from sshmr.errors import UsageError
from sshmr.job.packages import archives, settings, short_digest, without_secrets
from sshmr.job.packages.projects import build, wheel_tag
from sshmr.job.packages.requirements import NoWheel, Target, checked

Pins = dict[str, Requirement]  # by name: each an exact version or a URL
_DEFAULT_INDEX = ("--index-url", "https://pypi.org/simple")
_WITHOUT_WHEELS = re.compile(r"([\w.-]+(?:[=<>]\S+)?) ha(?:s|ve) no usable wheels")
_LINUX = {"glibc": "manylinux", "musl": "musllinux"}
# Where uv has no name for a system or machine, one that has only pure wheels will do.
_SYSTEMS = ("macos", "freebsd", "netbsd", "openbsd")
_MACHINES = {"x86_64", "amd64", "i686", "aarch64", "arm64", "armv6l", "armv7l"}
_MACHINES |= {"ppc64le", "ppc64", "s390x", "riscv64", "loongarch64"}
_ANSWER = """
import json, subprocess, sys
answer = json.loads(subprocess.check_output([sys.executable, *sys.argv[3:]]).splitlines()[-1])
facts = json.loads(sys.argv[1]) | {"sys_executable": sys.argv[2]}  # or uv would ask at every run
assert facts.keys() <= answer.keys(), "sshmr does not know this version of uv"
print(json.dumps({**answer, **facts, "markers": answer["markers"] | facts["markers"]}))
"""


class Uv:
    def __init__(self, table: str, any_target: Target) -> None:
        """`table` is the JSON of a header's `tool.uv`, if it has one."""
        self._variables = {**os.environ, "UV_NO_WRAP": "1"}  # or a URL could be cut in two
        # A run's own limits come on stdin. With -c, they would replace the user's constraints.
        self._variables["UV_CONSTRAINT"] = f"/dev/stdin {os.getenv('UV_CONSTRAINT', '')}".strip()
        self._variables.pop("UV_COMPILE_BYTECODE", None)  # the stand-in cannot
        self._options: list[str] = []
        self._built: set[str] = set()
        self._table: dict[str, object] = {}
        self._accepted: dict[tuple[str, Target], bool] = {}
        places = self._places(any_target)
        if table:  # its project hides that of the current folder, whose places are added to it
            self._table = json.loads(table)
            for option, url in places:
                key = "find-links" if option == "--find-links" else "index"
                place = {"url": url, "default": option == "--index-url"} if key == "index" else url
                if isinstance(listed := self._table.setdefault(key, []), list):
                    listed.append(place)
            places = self._places(any_target)
        self._options = settings.follow_pip(self._variables, {option for option, _ in places})

    def accepts(self, found: Distribution, target: Target) -> bool:
        """Tells whether uv, under the user's constraints, would take this one's wheel there.

        That wheel is gone, so uv is shown an empty one with the same name, version and tags.
        """
        stem = f"{re.sub('[-.]+', '_', found.name)}-{found.version}"
        tag = wheel_tag(found.read_text("WHEEL") or "")
        if (stem, target) not in self._accepted:
            self._accepted[stem, target] = False
            with TemporaryDirectory() as folder, suppress(NoWheel):
                with zipfile.ZipFile(path := Path(folder, f"{stem}-{tag}.whl"), "w") as wheel:
                    wheel.writestr(f"{stem}.dist-info/METADATA", found.read_text("METADATA") or "")
                wanted = f"{found.name} @ {path.as_uri()}"
                pinned = self._run(["compile", "--offline", "--no-deps"], target, [wanted])
                self._accepted[stem, target] = os.path.basename(folder) in pinned
        return self._accepted[stem, target]

    def compile(
        self, wanted: Sequence[str], target: Target, limits: Sequence[str], preferred: Sequence[str]
    ) -> Pins:
        """Pins the requirements and all that they need, at `preferred` versions if possible."""
        settings.refuse_unfollowed()
        with TemporaryDirectory() as folder:
            # uv keeps the versions that it finds in its output file.
            (pinned := Path(folder, "pinned.txt")).write_text("\n".join(preferred), "utf-8")
            try:
                self._run(["compile", "--no-annotate", f"-o{pinned}"], target, wanted, limits)
            except NoWheel as error:
                self._build_lacking(error)
                return self.compile(wanted, target, limits, preferred)
            lines = [line.rstrip(" \\") for line in pinned.read_text("utf-8").splitlines()]
        # Besides pins there are options and comments, and the paths that tool.uv.sources gave.
        pins = map(Requirement, checked(line for line in lines if re.match(r"[\w/]|-e", line)))
        return {pin.name: pin for pin in pins}

    def _build_lacking(self, error: NoWheel) -> None:
        """Builds here a package that has no wheel, so that another try may succeed."""
        named = _WITHOUT_WHEELS.findall(error.details["uv"])
        if self._table or not (lacking := [one for one in named if one not in self._built]):
            raise error
        self._built.add(lacking[-1])
        folder = build(lacking[-1], (self._options, self._variables)).parent
        links = filter(None, [self._variables.get("UV_FIND_LINKS"), str(folder)])
        self._variables["UV_FIND_LINKS"] = ",".join(links)

    def install(self, pin: Requirement, target: Target, prefix: str) -> Distribution:
        """Installs one distribution. Without --reinstall, uv's cache would hide a rebuilt wheel."""
        install = ["install", "--no-deps", "--reinstall", "--no-compile", "--prefix", prefix, "-r"]
        # As a constraint too, since an override replaces a requirement.
        self._run(install, target, [str(pin)], [] if pin.url else [str(pin)])
        for info in Path(prefix).glob("lib*/*/*-packages/*.dist-info"):
            return Distribution.at(info)
        raise NoWheel(target, f"uv did not install {pin.name} for {target}")

    def _run(
        self, words: list[str], target: Target, wanted: Sequence[str], limits: Sequence[str] = ()
    ) -> str:
        """Runs `uv pip` on a project, since it reads `tool.uv` from no other file."""
        with TemporaryDirectory() as folder:
            project = {"name": "sshmr-job", "version": "0", "dependencies": list(wanted)}
            text = f"project = {_toml(project)}\ntool.uv = {_toml(self._table)}"
            Path(folder, "pyproject.toml").write_text(text, "utf-8")
            command = [find_uv_bin(), "pip", *words, f"{folder}/pyproject.toml", *self._options]
            command += ["--only-binary", ":all:", "--color", "never"]
            command += ["--python", stand_in(target), "--no-python-downloads"]
            command += ["--project", folder] if self._table else []
            command += ["--no-cache"] if "?" in text else []  # which would keep a URL's token
            stdin = "\n".join(limits).encode()
            done = subprocess.run(command, env=self._variables, input=stdin, capture_output=True)
        said = _shown(done.stderr.decode(errors="replace"))
        # uv only warns of settings that it cannot read, and goes on with the default index.
        if self._table and f"{os.path.basename(folder)}/pyproject.toml" in said:
            raise UsageError("the job file's tool.uv tables are not valid", uv=said)
        if done.returncode and b"No solution found" in done.stderr:
            raise NoWheel(target, _blame(wanted, said, target), uv=said)
        if done.returncode:
            advice = "this machine needs the index or URL, or wheels in a folder in UV_FIND_LINKS"
            raise UsageError("the packages could not be fetched", uv=said, next=advice)
        return done.stdout.decode()

    def _places(self, target: Target) -> list[tuple[str, str]]:
        """Lists where uv's settings have it look besides PyPI, each as an option and its URL."""
        words = ["compile", "--offline", "--emit-index-url", "--emit-find-links"]
        shown = self._run(words, target, [])
        places = re.findall(r"^(--(?:(?:extra-)?index-url|find-links)) (.*)", shown, re.MULTILINE)
        return [place for place in places if place != _DEFAULT_INDEX]


def _blame(wanted: Sequence[str], said: str, target: Target) -> str:
    """Words a refusal that names the requirements which uv's explanation names."""
    words = re.findall(r"[\w-]+", said)
    named = [text for text in wanted if re.split(r"[^\w-]", text)[0] in words] or wanted
    shown = " and ".join(map(without_secrets, named))
    if len(named) > 1:
        return f"{shown} cannot be had together for {target}"
    return f"{shown}, or a package that it needs, has no wheel for {target}"


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _shown(text: str) -> str:
    """Returns what uv said, shortened and without secrets."""
    lines = [line.strip() for line in without_secrets(text).splitlines()]
    lines = [line for line in lines if line and not re.search("^Using |/dev/stdin", line)]
    return "\n".join(lines if len(lines) <= 14 else [*lines[:6], "...", *lines[-7:]])


def stand_in(target: Target) -> str:
    """Writes a program that uv takes for the target's Python, and returns its path.

    uv's own --python-platform has no name for armv7l, ppc64le, a free-threaded Python or most
    versions of glibc. But uv learns about any interpreter from a script that prints JSON. The
    stand-in has this machine's Python run that script, and puts the host's facts into the answer.
    """
    major, minor = target.release or (1, 2)  # musl does not tell its version
    system = target.system.rstrip("0123456789")
    name = system if system in _SYSTEMS else _LINUX.get(system, "haiku")
    facts = {
        "markers": target.markers,
        "os": {"name": name, "major": major, "minor": minor, "release": ""},
        "arch": target.machine if target.machine in _MACHINES else "wasm32",
        "manylinux_compatible": target.system in _LINUX,
        "gil_disabled": "t" in target.abi.partition("-")[2],
    }
    command = shlex.join([sys.executable, "-Ic", _ANSWER, json.dumps(facts)])
    script = f'#!/bin/sh\nexec {command} "$0" "$@"\n'.encode()
    path = archives.cache_folder() / f"python-{short_digest(script)}"
    if not path.exists():  # uv remembers the answer until the file's ctime moves
        with archives.writing(path) as file:
            file.write(script)
            os.fchmod(file.fileno(), 0o700)
    return str(path)
