"""What a receiver does about a sender that it cannot trust."""

import hashlib
from pathlib import Path

import pytest

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.shuffle import pieces, runs
from sshmr.worker.shuffle.pieces import ShardStore, seal


@pytest.fixture
def context(tmp_path):
    workspace = Workspace(str(tmp_path), "job")
    workspace.open()
    return Context({}, workspace, print)


def arrive(context, task, partition):
    """Puts a well-formed bundle into the inbox. Returns its path, and a call that accepts it."""
    with open(context.workspace.path("out", "run"), "wb") as file:
        run = runs.write_run(file, [([b"a\n"], None)])
    header = seal({"pieces": [(task, "0a", partition, [run[2:]])]})
    path = Path(context.workspace.path("inbox", "copy"))
    path.write_bytes(header + Path(run.path).read_bytes())
    names = pieces.digest_of_names([("m1", "0a")])
    order = {"order": names, "partitions": [0], "compressed": False}
    digest = hashlib.sha256(header).hexdigest()
    return path, lambda: pieces.accept(context, "s", "copy", digest, guarded=True, **order)


def test_a_file_that_is_still_open_cannot_change_what_was_checked(context):
    path, accept = arrive(context, "m1", 0)
    with open(path, "r+b", buffering=0) as still_open:
        accept()
        still_open.write(bytes(4096))
    (run,), _ = ShardStore(context.workspace, "s").runs_to_reduce([0], (1, "0a", {}))
    assert list(runs.read_batches(run)) == [([b"a\n"], None)]


@pytest.mark.parametrize(("task", "partition"), [("m2", 0), ("m1", "../../../escaped")])
def test_only_the_pieces_that_were_ordered_are_taken(context, tmp_path, task, partition):
    _, accept = arrive(context, task, partition)
    with pytest.raises(Damaged, match="other pieces"):
        accept()
    assert list(tmp_path.rglob("*.table")) == []
