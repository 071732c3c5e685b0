"""A checkpoint never mixes the results of two versions of any code, and a large result is cheap."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from sshmr.sweep.checkpoint import Checkpoint
from sshmr.worker.codec import ranges
from sshmr.worker.codec.values import encode_value
from tests.support.wheels import build_wheel, only_from

SWEEP = """
import importlib, importlib.util, sys, sshmr
def from_path(path):
    spec = importlib.util.spec_from_file_location("plugin", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
def version(n):
    open({calls!r}, "a").write("x")
    return {version}
print(*sshmr.map(version, range(int(sys.argv[1])), checkpoint="kept", {options}))
"""


def sweeper(site, version, options="slots=1"):
    """A function that runs a script for so many items, and returns its results and its calls."""
    calls = site.write("calls", "")
    site.write("sweep.py", SWEEP.format(calls=str(calls), version=version, options=options))

    def sweep(items):
        calls.write_text("")
        command = [sys.executable, "-B", "sweep.py", str(items)]
        done = subprocess.run(command, cwd=site.folder, env=site.env, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout.decode().split(), len(calls.read_text())

    return sweep


def test_an_upgrade_of_a_package_that_is_sent(make_site, tmp_path):
    site = make_site(1)
    site.env |= only_from(wheels := tmp_path / "wheels", tmp_path / "cache")
    options = f"cluster={str(site.inventory)!r}, packages=['foo']"
    sweep = sweeper(site, "__import__('foo').VERSION", options)
    build_wheel(wheels, "foo", "1.0")
    assert sweep(2) == (["1.0"] * 2, 2)
    assert sweep(2) == (["1.0"] * 2, 0)
    build_wheel(wheels, "foo", "2.0")
    assert sweep(3) == (["2.0"] * 3, 3)
    build_wheel(wheels, "foo", "2.0", files={"foo/__init__.py": "VERSION = 'rebuilt'"})
    assert sweep(3) == (["rebuilt"] * 3, 3)


@pytest.mark.parametrize(
    ("path", "version"),
    [
        ("helper.py", "importlib.import_module('helper').VERSION"),
        ("plug-ins/a.py", "from_path({folder!r} + '/plug-ins/a.py').VERSION"),
        ("lib/site-packages/foo/inner.py", "importlib.import_module('foo').inner.VERSION"),
    ],
    ids=["by name", "by path", "installed"],
)
def test_a_change_to_code_that_a_task_loads(local, path, version):
    local.write("lib/site-packages/foo/__init__.py", "from . import inner")
    local.env["PYTHONPATH"] = str(local.folder / "lib/site-packages")
    sweep = sweeper(local, version.format(folder=str(local.folder)))
    local.write(path, "VERSION = 1")
    assert sweep(2) == (["1"] * 2, 2)
    local.write(path, "VERSION = 1")
    local.write("unrelated.py", "")
    assert sweep(3) == (["1"] * 3, 1)
    local.write(path, "VERSION = 2")
    assert sweep(4) == (["2"] * 4, 4)


def test_code_that_is_edited_while_its_item_runs(local):
    edit = f"open({str(local.folder / 'helper.py')!r}, 'w').write('VERSION = 2')"
    os.utime(local.write("helper.py", f"VERSION = 1\n{edit}"), (0, 0))
    sweep = sweeper(local, "importlib.import_module('helper').VERSION")
    assert sweep(1) == (["1"], 1)
    assert sweep(1) == (["2"], 1)


def test_damage_costs_its_line_or_all_that_depend_on_it(tmp_path):
    (code := tmp_path / "code.py").touch()
    writer = Checkpoint(tmp_path, "call", "seeds")
    writer.load("")
    writer.add([(b"a", b"1"), (b"b", b"x" * (3 << 20))], [])
    writer.add_code({str(code): True})
    writer.add([(b"c", b"3")], ["class"])
    writer.close()
    [path] = tmp_path.glob("v2-*")
    whole = path.read_bytes()
    for old, new, left in [
        (b"", b"", b"abc"),
        (b"\ta\t", b" a ", b"bc"),
        (b"xx\n", b"xy\n", b"ac"),
        (b"\tcode\t", b"\tcoda\t", b"ab"),
        (b"\tclass\n", b"\tclash\n", b"ab"),
        (b"\t3\n", b"\t3", b"ab"),
    ]:
        path.write_bytes(whole.replace(old, new))
        found = (reader := Checkpoint(tmp_path, "call", "seeds")).load("")
        assert b"".join(found) == left
        assert all(set(reader.read(stored)[:]) <= set(b"1x3") for stored in found.values())
        reader.close()


def test_a_value_is_decoded_from_a_file_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 16)
    rng = random.Random(5)
    for _ in range(100):
        text = "".join(rng.choices("a\x0b\x0c\né\ud83d", k=rng.randrange(60)))
        atoms = [text, text.encode(errors="ignore"), bytearray(b"\n" * 9), rng.randbytes(5000)]
        atoms += [10 ** rng.randrange(40), np.arange(rng.choice([2, 2000])), None, [], ""]
        value = rng.choice([rng.choice(atoms), {"key": rng.choices(atoms, k=5)}])
        (tmp_path / "file").write_bytes(b"<" + (data := encode_value(value)) + b">")
        with open(tmp_path / "file", "rb") as file:
            assert encode_value(ranges.decode_range(ranges.FileRange(file, 1, len(data)))) == data


LARGE = """
import re, zlib, numpy, sshmr
SIZE = 100 << 20
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
def make(kind):
    data = numpy.random.default_rng(0).bytes(1 << 20) * (SIZE >> 20)
    value = {"bytes": bytes, "array": numpy.frombuffer, "text": lambda _: "line\\n" * (SIZE // 5)}
    return zlib.crc32(data), value[kind](data)
with sshmr.connect(slots=2) as client:
    list(client.map(abs, [0]))
    before = peak()
    for _ in ("computed", "stored"):
        for checksum, data in client.map(make, ["bytes", "array", "text"], checkpoint="kept"):
            if isinstance(data, str):
                assert 5 * data.count("line\\n") == len(data) == SIZE
            else:
                assert zlib.crc32(data) == checksum
            del data
print((peak() - before) / SIZE)
"""


def test_a_large_result_takes_less_than_two_copies(local):
    done = subprocess.run([sys.executable, "-c", LARGE], cwd=local.folder, env=local.env, stdout=-1)
    for path in (local.folder / "kept").iterdir():
        path.unlink()
    assert 1 <= float(done.stdout) < 2
