"""Every byte goes in and out, or there is an error, however the streams behave."""

import fcntl
import os
import signal
import struct
import termios

import pytest

from tests.support.site import wait_for

DATA = b"".join(b"%d\n" % n for n in range(200_000))
COPY = ("run", "-i", "in", "-n", 0, "--slots", 1, "--mapper", "cat", "-q")


def waiting_bytes(pipe):
    return struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0]


@pytest.fixture(params=["", "1"], ids=["buffered", "unbuffered"])
def copier(request, local):
    local.env["PYTHONUNBUFFERED"] = request.param
    local.put(0, "a", DATA)
    return local


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_pipe_gets_every_byte_across_a_suspension(copier, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    job = copier.spawn(*COPY, stdout=writer)
    os.close(writer)
    wait_for(lambda: waiting_bytes(reader), "the pipe to fill")
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    job.send_signal(signal.SIGCONT)
    with open(reader, "rb") as pipe:
        assert pipe.read() == DATA
    copier.finish(job)


def test_a_full_disk_is_an_error(copier):
    with open("/dev/full", "wb") as full:
        outcome = copier.finish(copier.spawn(*COPY, stdout=full), status=1)
    assert "cannot write the result: No space left on device" in outcome.stderr
    assert copier.sshmr("resume").stdout == DATA
