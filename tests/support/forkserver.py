"""Runs `python -m sshmr` in a fork of a Python that has already imported it.

The imports are half of a small job's cost, and the tests run a thousand commands. Each is still a
process of its own, which runs the real entry point and ends as Python does. With
SSHMR_TEST_FRESH=1, each starts a new Python instead.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from itertools import cycle
from pathlib import Path

# Python and the modules read other variables as they start, so a fork would miss a change to those.
READ_LATER = ("XDG_", "TMPDIR", "PIP_", "UV_", "PYTEST_CURRENT_TEST")
LAZY_MODULES = (
    "encodings.idna",
    "sshmr.coordinator.packages",
    "sshmr.inventory.loader",
    "sshmr.query.job",
)


def _read_at_start(env):
    return {name: value for name, value in env.items() if not name.startswith(READ_LATER)}


class ForkServers:
    """Two take turns, so that a job and its resume do not share a hash seed."""

    def __init__(self, env):
        self._env, self._stack = env, ExitStack()
        self._turns = cycle(self._start_server() for _ in range(2))

    def suit(self, env):
        return _read_at_start(env) == _read_at_start(self._env)

    def start(self, arguments, cwd, env, has_stdin):
        stdin, to_stdin = _pipe() if has_stdin else (open(os.devnull, "rb"), None)  # noqa: SIM115
        (from_stdout, stdout), (from_stderr, stderr) = _pipe(), _pipe()
        line, theirs = socket.socketpair()
        with stdin, stdout, stderr, theirs:
            given = [each.fileno() for each in (stdin, stdout, stderr, theirs)]
            socket.send_fds(next(self._turns), [b"."], given)
        line.sendall(json.dumps([arguments, str(cwd), env]).encode())
        line.shutdown(socket.SHUT_WR)
        return Forked(line, to_stdin, from_stdout, from_stderr)

    def close(self):
        self._stack.close()

    def _start_server(self):
        ours, theirs = socket.socketpair()
        # Python sets up its streams by their kind, which must be that of a command's.
        streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with theirs:
            command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
            server = subprocess.Popen(command, cwd=root, env=self._env, **streams)
        self._stack.enter_context(server)
        self._stack.enter_context(ours)
        assert ours.recv(1), server.stderr.read().decode()
        return ours


def _pipe():
    return tuple(map(open, os.pipe(), ("rb", "wb")))


class Forked:
    """What tests use of a Popen. The process's id and then its status come over `line`."""

    def __init__(self, line, stdin, stdout, stderr):
        self._line, self.stdin, self.stdout, self.stderr = line, stdin, stdout, stderr
        self.pid, self.returncode = self._receive(), None

    def _receive(self):
        return int(self._line.recv(16, socket.MSG_WAITALL))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._line], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("sshmr", timeout)
            with self._line:
                self.returncode = self._receive()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, input=None, timeout=None):
        def feed():
            with suppress(BrokenPipeError), self.stdin:
                self.stdin.write(input)

        def drain(stream):
            with stream:
                return stream.read()

        pool = ThreadPoolExecutor(3)
        outputs = pool.map(drain, (self.stdout, self.stderr), timeout=timeout)
        if input is not None:
            pool.submit(feed)
        pool.shutdown(wait=False)
        outputs = tuple(outputs)
        self.wait(timeout)
        return outputs


def _await_command():
    """Returns the command's streams and its request, in the process that is to run it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps
    requests = socket.socket(fileno=os.dup(0))
    requests.send(b".")
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)
    else:
        os._exit(0)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, line = descriptors
    if not (pid := os.fork()):
        with open(line, "rb") as request:
            return streams, json.load(request)
    try:
        for stream in streams:
            os.close(stream)
        os.write(line, b"%16d" % pid)
        os.write(line, b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def serve():
    from sshmr.cli import COMMANDS
    from sshmr.transport import bootstrap

    for module in (*(f"sshmr.cli.{name}" for name in COMMANDS.values()), *LAZY_MODULES):
        import_module(module)
    for compiled in (False, True):
        for compressed in (False, True):
            bootstrap.worker_code(compiled, compressed)
    gc.freeze()

    streams, (arguments, cwd, env) = _await_command()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[0], sys.argv[1:] = os.getcwd(), arguments
    runpy.run_module("sshmr", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    serve()
