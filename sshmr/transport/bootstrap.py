"""Starts the worker on a host, from code sent over the channel. Nothing is written there."""

import functools
import hashlib
import marshal
import math
import re
import sys
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from sshmr.errors import HostUnreachable, LoginCutShort
from sshmr.inventory import Host
from sshmr.transport.channel import Channel
from sshmr.transport.connector import Connector

START_SECONDS = 45
MIN_START_SECONDS = 5
MAX_NOISE_BYTES = 1 << 20
OLDEST_PYTHON = (3, 8)

# Reversed on the command line, so that a shell which echoes commands does not print it.
_MARKER = "sshmr-worker-starts-here"
_GREETING = re.compile(_MARKER.encode() + rb" (\d+) (\d+) ([0-9a-f]{8}|);")
# It says which Python it is and which bytecode that runs, then runs what it is sent.
_STUB = (
    "import sys; sys.path[:]=filter(None,sys.path); import os;"
    ' magic=getattr(sys.modules.get("_frozen_importlib_external"),"MAGIC_NUMBER",b"");'
    ' os.write(1,("%s %d %d %s;"%(sys.argv[1][::-1],sys.version_info[0],sys.version_info[1],'
    "magic and magic.hex())).encode());"
    " exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
)
# Each folder is unpacked, and each module loaded, only if the job imports it.
_LOADER = """
import gc, marshal, zlib
gc.disable()

class Importer:
    packed = marshal.loads(sys.stdin.buffer.read(%d))
    modules = {}

    def find_spec(self, name, path=None, target=None):
        stem = name.replace(".", "/")
        for origin in (stem + "/__init__.py", stem + ".py"):
            folder = origin.rpartition("/")[0]
            if folder in self.packed:
                self.modules.update(marshal.loads(zlib.decompress(self.packed.pop(folder))))
            if origin in self.modules:
                return type(sys.__spec__)(name, self, origin=origin, is_package=folder == stem)

    def create_module(self, spec):
        pass

    def exec_module(self, module):
        module.__file__ = origin = module.__spec__.origin
        code = self.modules[origin]
        code = compile(code, origin, "exec") if type(code) is str else marshal.loads(code)
        exec(code, vars(module))

sys.meta_path.insert(0, Importer())
__import__("sshmr.worker.main").worker.main.main()
"""
_MARSHAL_VERSION = 4  # which every Python reads
_OTHER_PYTHONS = (
    "python{}.{}".format(*sys.version_info),  # first, since pickled functions need it
    *(f"python3.{minor}" for minor in range(20, 7, -1)),
    "python",
)
_FIND_PYTHON = (
    f"for name in {' '.join(_OTHER_PYTHONS)}; do"
    f' $name -c "import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})" 2>/dev/null </dev/null'
    ' && exec $name "$@"; done'
)
# A fixed hash seed makes a mapper that walks a set repeatable. Without coercion, commands get
# the host's own locale, and file names are UTF-8 whatever that is.
WORKER_ENVIRONMENT = ["PYTHONHASHSEED=0", "PYTHONCOERCECLOCALE=0", "PYTHONUTF8=1"]
_PACKING = threading.Lock()


class NoPython(LoginCutShort):
    """The login worked, but there is no Python to run the worker."""


@functools.cache
def worker_sources() -> dict[str, str]:
    package = Path(__file__).parents[1]
    paths = [package / "__init__.py", *sorted((package / "worker").rglob("*.py"))]
    return {path.relative_to(package.parent).as_posix(): path.read_text("utf-8") for path in paths}


def worker_digest() -> str:
    return hashlib.sha256("\0".join(worker_sources().values()).encode()).hexdigest()


@functools.cache
def _payload(compiled: bool, compressed: bool) -> bytes:
    folders: dict[str, dict[str, str | bytes]] = defaultdict(dict)
    for origin, source in worker_sources().items():
        # Cached bytecode, since compiling would be most of a small job's cost.
        cache = SourceFileLoader("worker", str(Path(__file__).parents[2] / origin))
        module = marshal.dumps(cache.get_code("worker")) if compiled else source
        folders[origin.rpartition("/")[0]][origin] = module
    packed = {
        folder: zlib.compress(marshal.dumps(modules, _MARSHAL_VERSION), 1 if compressed else 0)
        for folder, modules in folders.items()
    }
    code = marshal.dumps(packed, _MARSHAL_VERSION)
    loader = (_LOADER % len(code)).encode()
    return b"%d\n%b%b" % (len(loader), loader, code)


def start_worker(connector: Connector, host: Host, timeout: float = math.inf) -> Channel:
    """Blocks until the worker's code is sent. What the channel carries next is frames.

    `timeout` shortens each of the usual waits for the host.
    """
    try:
        return _start(connector, host, [host.python], timeout)
    except NoPython as error:
        if host.python != Host.python:
            raise
        try:
            return _start(connector, host, ["/bin/sh", "-c", _FIND_PYTHON, "sh"], timeout)
        except (NoPython, HostUnreachable):
            raise error from None


def _start(connector: Connector, host: Host, python: Sequence[str], timeout: float) -> Channel:
    argv = ["env", *WORKER_ENVIRONMENT, *python, "-Sc", _STUB, _MARKER[::-1]]
    channel = connector.open(host, argv, timeout)
    seconds = min(START_SECONDS, max(timeout, MIN_START_SECONDS))
    deadline, watchdog = time.monotonic() + seconds, threading.Timer(seconds, channel.close)
    watchdog.daemon = True
    watchdog.start()
    try:
        version, magic = _await_marker(channel, host, deadline)
        if version < OLDEST_PYTHON:
            raise NoPython(
                "Python is too old: {}.{}, where sshmr needs 3.8".format(*version),
                next="set python in the inventory to a newer one",
            )
        with _PACKING:  # or every host's thread would pack it
            payload = _payload(magic == MAGIC_NUMBER, not host.is_local)
        channel.send(payload)
    except BaseException as error:
        channel.close()
        if isinstance(error, OSError):
            raise HostUnreachable("the connection closed while the worker was starting") from None
        raise
    finally:
        watchdog.cancel()
    return channel


def _await_marker(channel: Channel, host: Host, deadline: float) -> tuple[tuple[int, int], bytes]:
    """Passes over whatever login scripts print. Returns Python's version and bytecode tag."""
    seen = b""
    while len(seen) < MAX_NOISE_BYTES and (data := channel.recv(65536)):
        seen += data
        if found := _GREETING.search(seen):
            return (int(found[1]), int(found[2])), bytes.fromhex(found[3].decode())
    expired = time.monotonic() >= deadline
    channel.close()
    output = (seen[-500:].decode(errors="replace") + channel.stderr_text()[-1000:]).strip()
    if expired or len(seen) >= MAX_NOISE_BYTES:
        raise LoginCutShort(
            "the login did not get as far as starting Python",
            output=output,
            next="a login script may be waiting for input: run it in interactive shells only",
        )
    if not output:
        raise HostUnreachable("the connection closed before Python started")
    raise NoPython(
        f"cannot start {host.python}",
        output=output,
        next="install Python 3.8 or newer there, or give its path as python in the inventory",
    )
