"""Starts the worker on a host, from code sent over the channel. Nothing is written there."""

import functools
import hashlib
import marshal
import re
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from sshmr.errors import HostUnreachable, LoginCutShort
from sshmr.inventory import Host
from sshmr.transport import failures
from sshmr.transport.channel import Channel
from sshmr.transport.connector import Connector
from sshmr.worker.runtime.protocol import Frame, encode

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
# It sends heartbeats while the code arrives, which on a shared link may take minutes. Each folder
# is unpacked, and each module loaded, only if the job imports it.
_LOADER = """
import gc, marshal, zlib
gc.disable()

def chunks(left):
    while left:
        chunk = sys.stdin.buffer.read1(left) or os._exit(1)
        left -= len(chunk)
        os.write(1, %r if left else %r)
        yield chunk

class Importer:
    packed = marshal.loads(b"".join(chunks(%d)))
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
def worker_code(compiled: bool, compressed: bool) -> bytes:
    """Packs the worker. Source is a third the size of bytecode, and takes 50 ms to compile."""
    level = (1 if compiled else 6) if compressed else 0
    folders: dict[str, dict[str, str | bytes]] = defaultdict(dict)
    for origin, source in worker_sources().items():
        # Cached bytecode, since compiling would be most of a small job's cost.
        cache = SourceFileLoader("worker", str(Path(__file__).parents[2] / origin))
        module = marshal.dumps(cache.get_code("worker")) if compiled else source
        folders[origin.rpartition("/")[0]][origin] = module
    packed = {
        folder: zlib.compress(marshal.dumps(modules, _MARSHAL_VERSION), level)
        for folder, modules in folders.items()
    }
    code = marshal.dumps(packed, _MARSHAL_VERSION)
    loader = (_LOADER % (encode(Frame("heartbeat")), encode(Frame("loaded")), len(code))).encode()
    return b"%d\n%b%b" % (len(loader), loader, code)


def reach_python(connector: Connector, host: Host, timeout: float) -> tuple[Channel, bool]:
    """Blocks until the host's Python waits for its code. Tells whether it runs our bytecode."""
    try:
        return _start(connector, host, [host.python], timeout)
    except NoPython as error:
        if host.python != Host.python:
            raise
        try:
            return _start(connector, host, ["/bin/sh", "-c", _FIND_PYTHON, "sh"], timeout)
        except (NoPython, HostUnreachable):
            raise error from None


def _start(
    connector: Connector, host: Host, python: Sequence[str], timeout: float
) -> tuple[Channel, bool]:
    argv = ["env", *WORKER_ENVIRONMENT, *python, "-Sc", _STUB, _MARKER[::-1]]
    channel = connector.open(host, argv, timeout)
    deadline = time.monotonic() + min(START_SECONDS, max(timeout, MIN_START_SECONDS))
    seen, found = b"", None  # login scripts may print anything ahead of the greeting
    while len(seen) < MAX_NOISE_BYTES and (data := channel.recv(deadline - time.monotonic())):
        if found := _GREETING.search(seen := seen + data):
            break
    if found and (int(found[1]), int(found[2])) >= OLDEST_PYTHON:
        return channel, found[3].decode() == MAGIC_NUMBER.hex()
    is_stalled = time.monotonic() >= deadline or len(seen) >= MAX_NOISE_BYTES
    output = (seen[-500:].decode(errors="replace") + channel.stderr_text()[-1000:]).strip()
    channel.close()
    if found:
        raise NoPython(
            f"Python is too old: {int(found[1])}.{int(found[2])}, where sshmr needs 3.8",
            next="set python in the inventory to a newer one",
        )
    if is_stalled:
        raise failures.stalled_login(output)
    if not output:
        raise HostUnreachable("the connection closed before Python started")
    raise NoPython(
        f"cannot start {host.python}",
        output=output,
        next="install Python 3.8 or newer there, or give its path as python in the inventory",
    )
