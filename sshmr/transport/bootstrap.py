"""Starts the worker on a host, from source sent over the channel. Nothing is written there."""

from __future__ import annotations

import functools
import hashlib
import json
import marshal
import sys
import threading
import zlib
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from sshmr.errors import HostUnreachable, LoginCutShort
from sshmr.inventory import Host
from sshmr.transport import Channel, Connector

START_SECONDS = 45
MAX_NOISE_BYTES = 1 << 20
OLDEST_PYTHON = (3, 8)

# Reversed on the command line, so that a shell which echoes commands does not print it.
_MARKER = "sshmr-worker-starts-here"
# No quote, backslash or `!`: this line has to mean the same to sh, tcsh and fish.
_STUB = (
    "import sys; sys.path[:]=filter(None,sys.path); import os;"
    " os.write(1,(sys.argv[1][::-1]+str(sys.version_info[0]*100+sys.version_info[1])).encode());"
    " exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
)
_LOADER = """
import json, marshal, zlib
from importlib.machinery import ModuleSpec
from importlib.util import MAGIC_NUMBER

class Importer:
    sources = json.loads(zlib.decompress(sys.stdin.buffer.read(%d)))
    compiled = sys.stdin.buffer.read(%d)
    compiled = marshal.loads(zlib.decompress(compiled)) if compiled and MAGIC_NUMBER == %r else {}

    def find_spec(self, name, path=None, target=None):
        stem = name.replace(".", "/")
        for origin in (stem + ".py", stem + "/__init__.py"):
            if origin in self.sources:
                package = origin.endswith("__init__.py")
                return ModuleSpec(name, self, origin=origin, is_package=package)

    def create_module(self, spec):
        pass

    def exec_module(self, module):
        module.__file__ = origin = module.__spec__.origin
        if origin in self.compiled:
            exec(marshal.loads(self.compiled[origin]), vars(module))
        else:
            exec(compile(self.sources[origin], origin, "exec"), vars(module))

sys.meta_path.insert(0, Importer())
__import__("sshmr.worker.runtime.server").worker.runtime.server.main()
"""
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


def _compiled() -> bytes:
    """From the .pyc files. Compiling would be most of what a small job costs a host."""
    base = Path(__file__).parents[2]
    codes = {
        origin: marshal.dumps(SourceFileLoader("worker", str(base / origin)).get_code("worker"))
        for origin in worker_sources()
    }
    return zlib.compress(marshal.dumps(codes), 1)


@functools.cache
def _payload(same_python: bool) -> bytes:
    sources = zlib.compress(json.dumps(worker_sources()).encode(), 1)
    compiled = _compiled() if same_python else b""
    loader = (_LOADER % (len(sources), len(compiled), MAGIC_NUMBER)).encode()
    return b"%d\n%b%b%b" % (len(loader), loader, sources, compiled)


def start_worker(connector: Connector, host: Host) -> Channel:
    """Blocks until the worker's code is sent. What the channel carries next is frames."""
    channel = connector.open(
        host, ["env", *WORKER_ENVIRONMENT, host.python, "-c", _STUB, _MARKER[::-1]]
    )
    expired = threading.Event()

    def give_up() -> None:
        expired.set()
        channel.close()

    watchdog = threading.Timer(START_SECONDS, give_up)
    watchdog.daemon = True
    watchdog.start()
    try:
        version = _await_marker(channel, host, expired)
        if version < OLDEST_PYTHON:
            raise NoPython(
                "Python is too old: {}.{}, where sshmr needs 3.8".format(*version),
                next="set python in the inventory to a newer one",
            )
        with _PACKING:  # or every host's thread would pack it
            payload = _payload(version == sys.version_info[:2])
        channel.send(payload)
    except OSError:
        channel.close()
        raise HostUnreachable("the connection closed while the worker was starting") from None
    except BaseException:
        channel.close()
        raise
    finally:
        watchdog.cancel()
    return channel


def _await_marker(channel: Channel, host: Host, expired: threading.Event) -> tuple[int, int]:
    """Passes over whatever login scripts print. Returns the version of the host's Python."""
    seen = b""
    while len(seen) < MAX_NOISE_BYTES and (data := channel.recv(65536)):
        seen += data
        version = seen.partition(_MARKER.encode())[2][:3]
        if len(version) == 3 and version.isdigit():
            return divmod(int(version), 100)
    channel.close()
    output = (seen[-500:].decode(errors="replace") + channel.stderr_text()[-1000:]).strip()
    if expired.is_set() or len(seen) >= MAX_NOISE_BYTES:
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
