"""Runs uv, which chooses versions and fetches wheels for a Python that need not be installed."""

from __future__ import annotations

import configparser
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sshmr.errors import UsageError
from sshmr.job.packages.targets import Target

_NO_SOLUTION = 1  # uv's exit status; other failures have 2
_DEFAULT_INDEX = "--index-url https://pypi.org/simple"


class NoSolution(UsageError):
    """No set of wheels meets the requirements."""


class Uv:
    def __init__(self) -> None:
        from uv import find_uv_bin

        self._program = find_uv_bin()
        self._environment = dict(os.environ)
        self._options: list[str] = []
        self._follow_pip()

    def compile(
        self,
        requirements: Sequence[str],
        target: Target,
        constraints: Sequence[str] = (),
        preferred: Mapping[str, str] | None = None,
    ) -> dict[str, Requirement]:
        """Pins the requirements and all that they need, by name."""
        with TemporaryDirectory() as folder:
            wanted, pinned = Path(folder, "wanted.in"), Path(folder, "pinned.txt")
            wanted.write_text("\n".join(["-c limits.txt", *requirements]), "utf-8")
            Path(folder, "limits.txt").write_text("\n".join(constraints), "utf-8")
            # uv keeps the versions that it finds in its output file, where it can.
            pinned.write_text("".join(f"{n}=={v}\n" for n, v in (preferred or {}).items()), "utf-8")
            self._run(["compile", str(wanted), "-o", str(pinned), "--no-annotate"], target)
            lines = [line.rstrip(" \\") for line in pinned.read_text("utf-8").splitlines()]
        pins = (Requirement(line) for line in lines if line[:1].isalnum())
        return {canonicalize_name(pin.name): pin for pin in pins}

    def install(self, pins: Sequence[Requirement], target: Target, folder: str) -> None:
        self._run(["install", "--no-deps", "--target", folder, *map(str, pins)], target)

    def _run(self, arguments: list[str], target: Target | None = None) -> str:
        command = [self._program, "pip", *arguments, *self._options, "--color", "never"]
        command += ["--python", sys.executable, "--no-python-downloads", "--only-binary", ":all:"]
        environment = dict(self._environment)
        if target:
            command += ["--quiet", "--python-version", target.python_version]
            command += ["--python-platform", target.uv_platform]
            if target.system == "macos":
                environment["MACOSX_DEPLOYMENT_TARGET"] = ".".join(map(str, target.release))
        done = subprocess.run(
            command, env=environment, input="", capture_output=True, text=True, errors="replace"
        )
        if done.returncode == _NO_SOLUTION and arguments[0] == "compile":
            raise NoSolution("no wheels fit", uv=_shortened(done.stderr))
        if done.returncode:
            raise UsageError(
                "the packages could not be fetched",
                uv=_shortened(done.stderr),
                next="this machine needs the index, or wheels in a folder that UV_FIND_LINKS names",
            )
        return done.stdout

    def _follow_pip(self) -> None:
        """uv ignores pip's settings. They apply here, wherever uv has no index of its own.

        They go in variables, since an index's address may hold a password that `ps` would show.
        """
        pip, variables = pip_settings(), self._environment
        shown = self._run(["compile", "-", "--no-header", "--emit-index-url", "--emit-find-links"])
        own = [line for line in shown.splitlines() if line.startswith("--")]
        links = [line.partition(" ")[2] for line in own if line.startswith("--find-links")]
        has_index = len(own) - own.count(_DEFAULT_INDEX) > len(links)
        more = map(os.path.expanduser, pip.get("find-links", "").split())
        if more_links := [link for link in more if "://" in link or os.path.exists(link)]:
            variables["UV_FIND_LINKS"] = ",".join(links + more_links)
        if "cert" in pip:
            variables.setdefault("SSL_CERT_FILE", os.path.expanduser(pip["cert"]))
        if _is_true(variables.get("UV_NO_INDEX")) or (
            _is_true(pip.get("no-index")) and not has_index
        ):
            self._options.append("--no-index")
        elif not has_index:
            names = {
                "index-url": "UV_DEFAULT_INDEX",
                "extra-index-url": "UV_EXTRA_INDEX_URL",
                "trusted-host": "UV_INSECURE_HOST",
            }
            for key in names.keys() & pip.keys():
                variables.setdefault(names[key], " ".join(pip[key].split()))
            if "extra-index-url" in pip:  # pip takes the best version of all its indexes
                variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")


def pip_settings() -> dict[str, str]:
    """What `pip install` would read from its files and variables."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    shared = platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep)
    own = ["~/.pip", "~/.config/pip", platformdirs.user_config_dir("pip")]
    folders = [*shared, "/etc", *([] if os.path.exists(named) else own), sys.prefix]
    paths = [*(os.path.expanduser(f"{folder}/pip.conf") for folder in folders), named]
    parser = configparser.RawConfigParser(strict=False)
    if named != os.devnull:
        with suppress(configparser.Error):
            parser.read(paths, "utf-8")
    sections = (parser.items(name) for name in ("global", "install") if parser.has_section(name))
    settings = [item for section in sections for item in section]
    settings += [(key[4:], value) for key, value in os.environ.items() if key.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in settings if value}


def _is_true(setting: str | None) -> bool:
    return (setting or "").lower() in ("1", "true", "yes", "on")


def _shortened(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return "\n".join(lines if len(lines) <= 14 else [*lines[:6], "...", *lines[-7:]])
