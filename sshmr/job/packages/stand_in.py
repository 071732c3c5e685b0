"""A program that uv takes for a host's Python, so that it chooses wheels as it would there.

uv's own --python-platform has no name for armv7l, ppc64le, a free-threaded Python or most versions
of glibc. But uv learns about any interpreter by running a script in it, which prints JSON. The
stand-in has this machine's Python run that script, and puts the host's facts into the answer.
"""

import hashlib
import json
import os
import shlex
import sys

from sshmr.job.packages import archives
from sshmr.job.packages.targets import Target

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


def stand_in(target: Target) -> str:
    """Writes the program for the target, and returns its path."""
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
    path = archives.cache_folder() / f"python-{hashlib.sha256(script).hexdigest()[:24]}"
    if not path.exists():  # uv remembers the answer until the file's ctime moves
        with archives.writing(path) as file:
            file.write(script)
            os.fchmod(file.fileno(), 0o700)
    return str(path)
