"""--follow shows each line once, whatever the real logrotate and the network do meanwhile."""

import copy
import itertools
import random
import signal
import subprocess

import pytest

from sshmr.worker.grep.cursors import Follower
from tests.support.log_writers import program

MODES = {
    "create": "create",
    "copytruncate": "copytruncate",
    "compress": "create\ncompress",
    "delaycompress": "create\ncompress\ndelaycompress",
    "packed-copy": "copytruncate\ncompress",
    "renamecopy": "renamecopy\ncreate",
    "dateext": "create\ndateext\ndateformat -%Y%m%d%s\ncompress",
    "nocreate": "nocreate",
    "copy": "copy",
}


class Log:
    def __init__(self, folder, mode):
        folder.mkdir(exist_ok=True)
        self.path, self.written = folder / "app.log", []
        self._config, self._dates = folder.parent / "rotate.conf", itertools.count(20260101)
        self._mode = mode

    def write(self, count):
        lines = [f"line {len(self.written) + n}" for n in range(count)]
        with self.path.open("a") as file:
            file.writelines(f"{line}\n" for line in lines)
        self.written += lines

    def rotate(self):
        rules = MODES[self._mode].replace("%Y%m%d%s", str(next(self._dates)))
        self._config.write_text(f"{self.path} {{\nrotate 99\nmissingok\n{rules}\n}}\n")
        state = self._config.with_suffix(".state")
        subprocess.run([program("logrotate"), "-f", "-s", state, self._config], check=True)


@pytest.mark.parametrize("pattern", ["*.log", "app.log*"])
@pytest.mark.parametrize("mode", MODES)
def test_cursors_outlive_rotations_and_workers(tmp_path, monkeypatch, mode, pattern):
    monkeypatch.setattr("sshmr.worker.grep.cursors.LISTING_SHARE", 1e9)
    for seed in range(3):
        draw, log, seen, said = random.Random(seed), Log(tmp_path / str(seed), mode), [], []
        position = {"cursors": {}, "settled": []}
        follower = Follower([pattern], str(log.path.parent), position, said.append)
        log.write(1)
        for action in ["poll", *draw.choices(["write", "write", "poll", "rotate", "cut"], k=40)]:
            if action == "write":
                log.write(draw.choice([1, 3, 200]))
            elif action == "rotate":
                log.rotate()
            elif action == "cut":
                position = copy.deepcopy(follower.position)
                follower = Follower([pattern], str(log.path.parent), position, said.append)
            else:
                seen += [lines.block for lines in follower.poll()]
        seen += [lines.block for lines in follower.poll()]
        assert sorted(b"".join(seen).decode().splitlines()) == sorted(log.written), seed
        assert said == []


def test_logs_that_start_alike_and_a_gap(tmp_path, monkeypatch):
    monkeypatch.setattr("sshmr.worker.grep.cursors.LISTING_SHARE", 1e9)
    said = []
    follower = Follower(["*"], str(tmp_path), {"cursors": {}, "settled": []}, said.append)

    def after(name, text):
        (tmp_path / name).write_text(text)
        return [lines.block for lines in follower.poll()]

    assert after("w-1.log", "banner\nhalf") == [b"banner\n"]
    assert after("w-2.log", "banner\ntwo\n") == [b"banner\ntwo\n"]
    assert after("w-1.log", "another start\n") == [b"another start\n"]
    assert "w-1.log was emptied" in said[0]


def test_a_removed_log_is_read_to_its_writers_last_word(tmp_path, monkeypatch):
    monkeypatch.setattr("sshmr.worker.grep.cursors.LISTING_SHARE", 1e9)
    follower = Follower(["*"], str(tmp_path), {"cursors": {}, "settled": []}, print)

    def after(text):
        writer.write(text)
        return b"".join(lines.block for lines in follower.poll())

    with open(tmp_path / "app.log", "wb", buffering=0) as writer:
        assert after(b"one\n") == b"one\n"
        (tmp_path / "app.log").unlink()
        assert after(b"two\n") == b"two\n"
        monkeypatch.setattr("sshmr.worker.grep.cursors.LINGER_SECONDS", -1)
        assert after(b"three\nhalf") == b"three\nhalf\n"


@pytest.mark.parametrize("mode", ["packed-copy", "delaycompress"])
def test_following_over_ssh(make_site, mode):
    site, draw = make_site(1), random.Random(mode)
    log, server = Log(site.data_dir(0) / "in", mode), site.cluster.servers[0]
    log.path.write_text("line from before\n")
    words = "grep", "-c", site.inventory, "--follow", "-e", "line", "-e", "ready"
    process = site.spawn(*words, "in/*.log", "--source", "echo ready", bufsize=0)
    seen = [process.stdout.readline()]
    assert seen == [b"node1:echo ready:1:ready\n"]
    for _ in range(3):
        log.write(2)
        while not seen[-1].endswith(f":{log.written[-1]}\n".encode()):
            seen.append(process.stdout.readline())
        steps = [log.rotate, log.rotate, server.drop_connections, *[lambda: log.write(300)] * 3]
        for step in draw.sample(steps, len(steps)):
            step()
    lines = [line for line in seen if b"ready" not in line]
    while len(lines) < len(log.written):
        lines += [line for line in [process.stdout.readline()] if b"ready" not in line]
    process.send_signal(signal.SIGINT)
    outcome = site.finish(process, 130)
    assert sorted(line.decode().strip().split(":")[3] for line in lines) == sorted(log.written)
    assert lines[0].endswith(b"app.log:2:line 0\n") and outcome.stdout == b""
    assert "it is back" in outcome.stderr and "may be missing\n" not in outcome.stderr
    assert site.leftovers() == []
