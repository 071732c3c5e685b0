"""Wheels made on the spot or fetched beforehand, so that tests of packages need no index."""

import os
import zipfile
from pathlib import Path

from tests.support.tiers import require

_FETCHED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sshmr-ci", "wheels")


def numpy_wheels(*minors):
    """The folder in which .ci/install has left numpy for these versions of Python 3."""
    present = all(list(_FETCHED.glob(f"numpy-*-cp3{minor}-*")) for minor in minors)
    require("numpy wheels", present, "run .ci/install, and test with its Pythons")
    return _FETCHED


def build_wheel(
    folder,
    name,
    version="1.0",
    tag="py3-none-any",
    requires=(),
    python=None,
    files=None,
    programs=None,
    inner_tag=None,
):
    """The module `name` has VERSION and TAG. `programs` maps names to "module:function".

    `inner_tag` is what the WHEEL file says, where that is not the tag in the file's name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    fields = [f"Requires-Dist: {needed}" for needed in requires]
    fields += [f"Requires-Python: {python}"] if python else []
    entries = [f"{program} = {point}" for program, point in (programs or {}).items()]
    members = {
        f"{name}/__init__.py": f"VERSION = {version!r}\nTAG = {tag!r}\n",
        **(files or {}),
        f"{info}/METADATA": "\n".join(
            ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields, ""]
        ),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {inner_tag or tag}\n",
        f"{info}/entry_points.txt": "\n".join(["[console_scripts]", *entries, ""]),
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for member, content in members.items():
            wheel.writestr(member, content)
    return path


def only_from(folder, cache):
    """The variables that make a folder of wheels the only source, whatever this machine has set."""
    return {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(folder),
        "UV_NO_CONFIG": "1",
        "XDG_CACHE_HOME": str(cache),
    }
