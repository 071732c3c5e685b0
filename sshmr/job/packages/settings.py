"""The user's settings of pip and uv, which say where packages come from."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from sshmr.errors import UsageError

_NAMES_A_SOURCE = re.compile(r"(UV|PIP)_((DEFAULT_)?INDEX|(EXTRA_)?(INDEX|PYPI)_URL|FIND_LINKS)")


def sources() -> Iterator[str | bytes]:
    """Each variable and file that may name an index. This is quick, since nothing is parsed."""
    yield from (value for name, value in os.environ.items() if _NAMES_A_SOURCE.fullmatch(name))
    for path in (*_pip_files(), *_uv_files()):
        with suppress(OSError):
            content = Path(path).read_bytes()
            yield content.partition(b"[tool.uv")[2] if path.endswith("pyproject.toml") else content


def _uv_files() -> list[str]:
    above = [Path.cwd(), *Path.cwd().parents]
    user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    files = [f"{folder}/{name}" for folder in above for name in ("uv.toml", "pyproject.toml")]
    files += [f"{folder}/uv/uv.toml" for folder in (user, "/etc/xdg", "/etc")]
    return [*files, os.environ.get("UV_CONFIG_FILE", "")]


def _pip_files() -> list[str]:
    """From the weakest to the strongest."""
    if (named := os.environ.get("PIP_CONFIG_FILE", "")) == os.devnull:
        return []
    shared = platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep)
    user = platformdirs.user_config_dir("pip")
    if sys.platform == "darwin" and not os.path.isdir(user):
        user = "~/.config/pip"
    folders = [*shared, "/etc", *([] if os.path.exists(named) else ["~/.pip", user]), sys.prefix]
    return [*(os.path.expanduser(f"{folder}/pip.conf") for folder in folders), named]


def pip_settings() -> dict[str, str]:
    """What `pip install` would read from its files and variables."""
    import configparser

    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _pip_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, "utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise UsageError(  # without the error's text, which quotes lines that hold passwords
                f"pip's configuration is not valid: {type(error).__name__}",
                file=path,
                next="save it in UTF-8, with a line [global] and then NAME = VALUE once for each",
            ) from None
        for name in sections.keys() & parser.sections():
            sections[name] |= {_option(key): value for key, value in parser.items(name)}
    variables = {_option(key[4:]): text for key, text in os.environ.items() if key[:4] == "PIP_"}
    ranked = [*sections.values(), variables]
    return {key: value for settings in ranked for key, value in settings.items() if value}


def _option(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--").replace("pypi-url", "index-url")
