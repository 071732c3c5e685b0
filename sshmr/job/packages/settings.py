"""The user's settings of pip and uv, on where packages come from and which versions to take."""

import configparser
import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import platformdirs

from sshmr.errors import UsageError

_FALSE = ("0", "f", "false", "n", "no", "off")
_FOLLOWED = {  # pip's options, by the variable that tells uv the same
    "SSL_CERT_FILE": "cert",
    "SSL_CLIENT_CERT": "client-cert",
    "ALL_PROXY": "proxy",
    "UV_INSECURE_HOST": "trusted-host",
    "UV_EXCLUDE_NEWER": "uploaded-prior-to",
}
# Each of these patterns matches the names of options, of pip and uv alike.
_REFUSED = "no-dep|require-hashes|requirement|editable|ignore-requires|all-releases|only-final"
_LIMITING = "constraint|override|exclude(?![-_]newer)"
_CHOOSING = f"(?<!no-)index|links|newer|prior-to|^pre|resolution|backend|{_LIMITING}|{_REFUSED}"


def sources() -> dict[str, str]:
    """Returns the text of each setting and file that may change a choice, by its name or path."""
    given = [*pip_settings().items(), *((f"uv {k}", v) for k, v in _variables("UV_").items())]
    found = {name: text for name, text in given if re.search(_CHOOSING, name.removeprefix("uv "))}
    limits = [file for name in found if re.search(_LIMITING, name) for file in found[name].split()]
    for path in (paths := [*_uv_files(), *map(os.path.expanduser, limits)]):
        with suppress(OSError):
            text = Path(path).read_text("utf-8", "replace")
            found[path] = text.partition("[tool.uv")[2] if path.endswith("pyproject.toml") else text
            included = re.findall(r"(?m)^\s*(?:-[cr]|--constraint|--requirement)[ =]*(\S+)", text)
            paths += {os.path.realpath(Path(path).parent / file) for file in included} - {*paths}
    return {name: text for name, text in found.items() if text}


def limit_versions() -> bool:
    """Tells whether there may be constraints, overrides or exclusions."""
    return any(re.search(_LIMITING, name + text) for name, text in sources().items())


def _uv_files() -> list[str]:
    above = [Path.cwd(), *Path.cwd().parents]
    user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    files = [f"{folder}/{name}" for folder in above for name in ("uv.toml", "pyproject.toml")]
    files += [f"{folder}/uv/uv.toml" for folder in (user, "/etc/xdg", "/etc")]
    return [*files, os.environ.get("UV_CONFIG_FILE", "")]


def _pip_files() -> list[str]:
    """Lists pip's files, from the weakest to the strongest."""
    if (named := os.environ.get("PIP_CONFIG_FILE", "")) == os.devnull:
        return []
    shared = platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep)
    user = platformdirs.user_config_dir("pip")
    if sys.platform == "darwin" and not os.path.isdir(user):
        user = "~/.config/pip"
    folders = [*shared, "/etc", *([] if os.path.exists(named) else ["~/.pip", user]), sys.prefix]
    return [*(os.path.expanduser(f"{folder}/pip.conf") for folder in folders), named]


def pip_settings() -> dict[str, str]:
    """Returns what `pip install` would read from its files and variables, less what is off."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _pip_files():
        try:
            (parser := configparser.RawConfigParser()).read(path, "utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise UsageError(  # without the error's text, which quotes lines that hold passwords
                f"pip's configuration is not valid: {type(error).__name__}",
                file=path,
                next="save it in UTF-8, with a line [global] and then NAME = VALUE once for each",
            ) from None
        for name in sections.keys() & parser.sections():
            sections[name] |= {_option(key): value for key, value in parser.items(name)}
    ranked = [*sections.values(), _variables("PIP_")]
    merged = {key: value for settings in ranked for key, value in settings.items() if value}
    return {key: value for key, value in merged.items() if value.lower() not in _FALSE}


def _variables(prefix: str) -> dict[str, str]:
    names = [name for name in os.environ if name.startswith(prefix)]
    return {_option(name.removeprefix(prefix)): os.environ[name] for name in names}


def _option(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--").replace("pypi-url", "index-url")


def follow_pip(variables: dict[str, str], own: Collection[str]) -> list[str]:
    """Adds pip's settings to uv's variables, and returns those that uv takes only as options.

    Lists are joined. Otherwise uv's setting wins; `own` has its options that name a place.
    """
    pip = {key: [*map(os.path.expanduser, text.split())] for key, text in pip_settings().items()}
    links = [link for link in pip.get("find-links", ()) if "://" in link or os.path.exists(link)]
    if joined := ",".join(filter(None, [variables.get("UV_FIND_LINKS"), *links])):
        variables["UV_FIND_LINKS"] = joined
    variables["UV_CONSTRAINT"] += "".join(f" {file}" for file in pip.get("constraint", ()))
    wanted = {name: " ".join(pip.get(option, ())) for name, option in _FOLLOWED.items()}
    wanted["UV_PRERELEASE"] = "allow" * ("pre" in pip)
    if "--index-url" not in own:
        wanted["UV_DEFAULT_INDEX"] = " ".join(pip.get("index-url", ()))
    if (has_no_index := {*own} <= {"--find-links"}) and (extra := pip.get("extra-index-url")):
        # pip takes the best version of all its indexes.
        wanted |= {"UV_EXTRA_INDEX_URL": " ".join(extra), "UV_INDEX_STRATEGY": "unsafe-best-match"}
    variables |= {name: text for name, text in wanted.items() if text and not variables.get(name)}
    is_forbidden = (variables.get("UV_NO_INDEX") or "0").lower() not in _FALSE
    return ["--no-index"] if is_forbidden or (has_no_index and "no-index" in pip) else []


def refuse_unfollowed() -> None:
    """Refuses the settings that would change pip's choice, and that uv is not told."""
    for option in filter(re.compile(_REFUSED).match, pip_settings()):
        advice = "unset it, in pip.conf or its PIP_ variable"
        raise UsageError(f"sshmr cannot follow pip's setting {option}", next=advice)
