"""Runs uv, which chooses versions and fetches wheels for a Python that need not be installed.

Requirements and settings reach it in files and variables. They may hold passwords, and `ps` shows
a command's arguments to every user.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from packaging.requirements import Requirement

from sshmr.errors import UsageError
from sshmr.job.packages.requirements import checked, without_secrets
from sshmr.job.packages.settings import pip_settings
from sshmr.job.packages.stand_in import stand_in
from sshmr.job.packages.targets import Target

_NO_SOLUTION = 1  # uv's exit status; other failures have 2
_DEFAULT_INDEX = ("--index-url", "https://pypi.org/simple")
_PIP_OPTIONS = {  # by the variable that tells uv the same
    "SSL_CERT_FILE": "cert",
    "SSL_CLIENT_CERT": "client-cert",
    "ALL_PROXY": "proxy",
    "UV_INSECURE_HOST": "trusted-host",
}


class NoSolution(UsageError):
    """No set of wheels meets the requirements."""


class Uv:
    def __init__(self, table: str, any_target: Target) -> None:
        """`table` is the JSON of a header's `tool.uv`, if it has one."""
        from uv import find_uv_bin

        self._program = find_uv_bin()
        self._environment = {**os.environ, "UV_NO_WRAP": "1"}  # or a URL could be cut in two
        self._options: list[str] = []
        self._table: dict[str, Any] = {}
        places = self._places(any_target)
        if table:
            self._table = _after(json.loads(table), places)
            places = self._places(any_target)
        self._follow_pip({option for option, _ in places})

    def compile(
        self,
        requirements: Sequence[str],
        target: Target,
        constraints: Sequence[str] = (),
        preferred: Mapping[str, str] | None = None,
    ) -> dict[str, Requirement]:
        """Pins the requirements and all that they need, by name."""
        with TemporaryDirectory() as folder:
            pinned = Path(folder, "pinned.txt")
            # uv keeps the versions that it finds in its output file, where it can.
            pinned.write_text("".join(f"{n}=={v}\n" for n, v in (preferred or {}).items()), "utf-8")
            arguments = ["compile", "-o", str(pinned), "--no-annotate"]
            self._run(arguments, target, requirements, constraints)
            lines = [line.rstrip(" \\") for line in pinned.read_text("utf-8").splitlines()]
        # Besides pins there are options and comments, and the paths that tool.uv.sources gave.
        pins = map(Requirement, checked(line for line in lines if re.match(r"[\w/]|-e", line)))
        return {pin.name: pin for pin in pins}

    def install(self, pins: Sequence[Requirement], target: Target, prefix: str) -> None:
        # As constraints too, since an override replaces a requirement.
        versions = [str(pin) for pin in pins if not pin.url]
        arguments = ["install", "--no-deps", "--prefix", prefix, "-r"]
        self._run(arguments, target, list(map(str, pins)), versions)

    def _run(
        self,
        arguments: list[str],
        target: Target,
        requirements: Sequence[str] = (),
        constraints: Sequence[str] = (),
    ) -> str:
        """The requirements go in a project, since `uv pip` reads `tool.uv` from no other file."""
        with TemporaryDirectory() as folder:
            project = {"name": "sshmr-job", "version": "0", "dependencies": list(requirements)}
            text = f"project = {_toml(project)}\ntool.uv = {_toml(self._table)}"
            Path(folder, "pyproject.toml").write_text(text, "utf-8")
            Path(folder, "limits.txt").write_text("\n".join(constraints), "utf-8")
            command = [self._program, "pip", *arguments, f"{folder}/pyproject.toml", *self._options]
            command += ["-c", f"{folder}/limits.txt", "--only-binary", ":all:", "--color", "never"]
            command += ["--python", stand_in(target), "--no-python-downloads"]
            command += ["--project", folder] if self._table else []
            command += ["--no-cache"] if "?" in text else []  # which would keep a URL's token
            done = subprocess.run(command, env=self._environment, input=b"", capture_output=True)
        said = _shown(done.stderr.decode(errors="replace"))
        if done.returncode == _NO_SOLUTION and arguments[0] == "compile":
            raise NoSolution("no wheels fit", uv=said)
        # uv only warns of settings that it cannot read, and goes on with the default index.
        if self._table and f"{os.path.basename(folder)}/pyproject.toml" in said:
            raise UsageError("the job file's tool.uv tables are not valid", uv=said)
        if done.returncode:
            raise UsageError(
                "the packages could not be fetched",
                uv=said,
                next="this machine needs the index, or wheels in a folder that UV_FIND_LINKS names",
            )
        return done.stdout.decode()

    def _places(self, target: Target) -> list[tuple[str, str]]:
        """Where uv's settings have it look besides PyPI, each as an option and its URL."""
        shown = self._run(["compile", "--emit-index-url", "--emit-find-links"], target)
        places = re.findall(r"^(--(?:(?:extra-)?index-url|find-links)) (.*)", shown, re.MULTILINE)
        return [place for place in places if place != _DEFAULT_INDEX]

    def _follow_pip(self, own: set[str]) -> None:
        """uv ignores pip's settings. They apply here, unless uv has its `own` for the purpose."""
        pip, variables = pip_settings(), self._environment
        links = map(os.path.expanduser, pip.get("find-links", "").split())
        if more := [link for link in links if "://" in link or os.path.exists(link)]:
            variables["UV_FIND_LINKS"] = ",".join(
                filter(None, [variables.get("UV_FIND_LINKS"), *more])
            )
        options = dict(_PIP_OPTIONS)
        if "--index-url" not in own:
            options["UV_DEFAULT_INDEX"] = "index-url"
        if has_no_index := own <= {"--find-links"}:
            options["UV_EXTRA_INDEX_URL"] = "extra-index-url"
            if "extra-index-url" in pip:  # pip takes the best version of all its indexes
                variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        for variable, option in options.items():
            if option in pip and not variables.get(variable):
                variables[variable] = " ".join(os.path.expanduser(pip[option]).split())
        if _is_true(variables.get("UV_NO_INDEX")) or (
            has_no_index and _is_true(pip.get("no-index"))
        ):
            self._options.append("--no-index")


def _after(table: dict[str, Any], places: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Adds the places to a header's own, since its project hides that of the current folder."""
    for option, url in places:
        if option == "--find-links":
            table["find-links"] = [*table.get("find-links", ()), url]
        else:
            index = {"url": url, "default": option == "--index-url"}
            table["index"] = [*table.get("index", ()), index]
    return table


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _is_true(setting: str | None) -> bool:
    return (setting or "").lower() in ("1", "t", "true", "y", "yes", "on")


def _shown(text: str) -> str:
    """What uv said, shortened and without secrets."""
    lines = [line.strip() for line in without_secrets(text).splitlines()]
    lines = [line for line in lines if line and not re.search("^Using |limits.txt", line)]
    return "\n".join(lines if len(lines) <= 14 else [*lines[:6], "...", *lines[-7:]])
