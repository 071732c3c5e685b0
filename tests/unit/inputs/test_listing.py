import errno
import json
import os
from types import SimpleNamespace

import pytest

from sshmr.worker.inputs import list_files
from sshmr.worker.inputs.listing import Identities

LINES = {"name": "lines", "encoding": None, "delimiter": None}


@pytest.fixture
def base(tmp_path):
    base = tmp_path / "base[1]"
    names = "a.log b.txt .hidden.log d/c.log d/_SUCCESS d/.git/x.log d/_tmp/y.log d/e/f.log"
    for name in names.split():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text("same\n")
    return base


def names(listing, base):
    return [file["path"].removeprefix(f"{base}/") for file in listing["files"]]


def reasons(listing, base):
    return {x["path"].removeprefix(f"{base}/"): x["reason"] for x in listing["unreadable"]}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.log", "a.log"),
        (".*.log", ".hidden.log"),
        ("[ab].???", "a.log b.txt"),
        ("d", "d/c.log d/e/f.log"),
        ("./d/", "d/c.log d/e/f.log"),
        ("*/", "d/c.log d/e/f.log"),
        ("d/**", "d/c.log d/e/f.log"),
        ("**/*.log", "a.log d/_tmp/y.log d/c.log d/e/f.log"),
        ("*/c.log", "d/c.log"),
        ("d/_SUCCESS", "d/_SUCCESS"),
        ("d/e/../../a.log", "a.log"),
        ("~/c.log", "d/c.log"),
    ],
)
def test_patterns(base, monkeypatch, pattern, expected):
    monkeypatch.setenv("HOME", str(base / "d"))
    listing = list_files([pattern], str(base), LINES)
    assert names(listing, base) == expected.split()
    assert listing["unreadable"] == listing["unmatched"] == []


def test_patterns_that_match_no_file_are_listed(base):
    (base / "empty").mkdir()
    barren = ["*.gz", "missing", "empty", "a.log/x", ""]
    assert list_files(["a.log", "*.log", *barren], str(base), LINES)["unmatched"] == barren


@pytest.mark.parametrize("name", ["[a].log", "a b", "it's", "$(x)", "a\nb", "a:b", "-n", "\udce9"])
def test_a_name_is_a_name(base, name):
    (base / name).write_text("x\n")
    listing = list_files([name], str(base), LINES)
    assert names(json.loads(json.dumps(listing)), base) == [name]


def test_each_file_is_listed_once_under_its_own_name(base):
    (base / "0-link").symlink_to("a.log")
    (base / "0-folder").symlink_to("d")
    (base / "d" / "loop").symlink_to("..")
    os.link(base / "b.txt", base / "hard")
    listing = list_files([".", "a.log", "[ab]*"], str(base), LINES)
    assert names(listing, base) == ["a.log", "b.txt", "d/c.log", "d/e/f.log"]
    assert len({file["identity"] for file in listing["files"]}) == 4


def test_what_is_no_file_is_reported(base):
    os.mkfifo(base / "pipe")
    (base / "dangling").symlink_to("nowhere")
    (base / "self").symlink_to("self")
    for pattern in ".", "*":
        assert reasons(list_files([pattern, os.devnull], str(base), LINES), base) == {
            "pipe": "a pipe, not a regular file",
            "dangling": "a link to something that does not exist",
            "self": os.strerror(errno.ELOOP),
            os.devnull: "a device, not a regular file",
        }


@pytest.mark.skipif(not os.path.exists("/proc/version"), reason="needs Linux")
def test_a_file_that_hides_its_size_is_not_taken_for_empty():
    (problem,) = list_files(["/proc/version"], "/", LINES)["unreadable"]
    assert "size does not match" in problem["reason"]


@pytest.mark.parametrize("pattern", [".", "**/*.log", "*"])
def test_denied_files_and_folders_are_reported(base, monkeypatch, pattern):
    # Modes do not stop root, which runs the tests in containers.
    def denying(call, denied):
        def guarded(path, *args):
            if path == str(denied):
                raise PermissionError(errno.EACCES, "Permission denied")
            return call(path, *args)

        return guarded

    monkeypatch.setattr(os, "scandir", denying(os.scandir, base / "d" / "e"))
    monkeypatch.setattr(os, "open", denying(os.open, base / "a.log"))
    listing = list_files([pattern], str(base), LINES)
    assert reasons(listing, base) == {"a.log": "Permission denied", "d/e": "Permission denied"}
    assert "d/c.log" in names(listing, base)


@pytest.fixture
def identity(tmp_path):
    def on_host(boot_id, mount, path, minor, inode=7):
        (tmp_path / "sys/kernel/random").mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys/kernel/random/boot_id").write_text(boot_id)
        (tmp_path / "self").mkdir(exist_ok=True)
        (tmp_path / "self/mountinfo").write_text(f"36 35 0:{minor} {mount} rw\n")
        status = SimpleNamespace(
            st_dev=os.makedev(0, minor), st_ino=inode, st_size=5, st_mtime_ns=9
        )
        return Identities(str(tmp_path)).of(path, status)

    return on_host


def test_cloned_machines_have_their_own_files(identity):
    disk = "/ / rw - ext4 /dev/sda1"
    assert identity("A", disk, "/log", 1) != identity("B", disk, "/log", 1)


def test_containers_share_a_volume_but_not_their_roots(identity):
    root = "/ / rw - overlay overlay"
    assert identity("A", root, "/log", 50) != identity("A", root, "/log", 51)
    one = identity("A", "/v /in rw - ext4 /dev/sda1", "/in/log", 1)
    assert one == identity("A", "/v /data rw - ext4 /dev/sda1", "/data/log", 1)


def test_a_network_file_is_the_same_wherever_it_is_mounted(identity):
    one = identity("A", "/ /mnt rw shared:1 - nfs4 filer:/export", "/mnt/logs/a", 40)
    other = r"/ /my\040logs rw - nfs filer.example:/export/logs"
    assert one == identity("B", other, "/my logs/a", 77)
    assert one != identity("B", other, "/my logs/a", 77, inode=8)
    assert one != identity("B", other, "/my logs/.snapshot/a", 77)


def test_a_missing_folder_is_told_from_one_without_a_match(base):
    patterns = ["d/*.gz", "d/gone.log", "*/gone/*", "gone/*/a.log", "d/gone/a.log", "gone/"]
    assert list_files(patterns, str(base), LINES)["missing"] == {
        "d/gone.log": f"{base}/d/gone.log",
        "gone/*/a.log": f"{base}/gone",
        "d/gone/a.log": f"{base}/d/gone/a.log",
        "gone/": f"{base}/gone",
    }


def test_older_files_are_counted_and_never_opened(base, monkeypatch):
    os.utime(base / "a.log", (0, 999))
    os.utime(base / "b.txt", (0, 1000))
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda *args: opened.append(args[0]) or real_open(*args))
    listing = list_files(["a.*", "b.*"], str(base), LINES, modified_since=1000)
    assert (names(listing, base), listing["older"], listing["unmatched"]) == (["b.txt"], 1, [])
    assert opened == [f"{base}/b.txt"]
