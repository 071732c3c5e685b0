"""A job's folder is private, and stays usable when it is wiped at any moment."""

import io
import os
import shutil

import pytest

from sshmr.worker.errors import Refusal
from sshmr.worker.hadoop import archives
from sshmr.worker.host import prepare
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import Workspace
from sshmr.worker.shuffle.pieces import ShardStore
from sshmr.worker.task.environment import task_folder


@pytest.fixture
def context(tmp_path):
    workspace = Workspace(str(tmp_path), "job")
    workspace.open()
    return Context({}, workspace, print)


def unpack_shipped(context):
    prepare._unpack(io.BytesIO(), context.workspace.path("files"), [("a/b", 0, False)])


def unpack_archive(context):
    members = [("a/b", 0o600, io.BytesIO())]
    archives._extract(context, iter(members), context.workspace.path("files", "lib"))


MAKERS_OF_FOLDERS = {
    "shard": lambda context: ShardStore(context.workspace, "s"),
    "task": lambda context: task_folder(context, "m0").__enter__(),
    "shipped": unpack_shipped,
    "archive": unpack_archive,
}


@pytest.mark.parametrize("maker", MAKERS_OF_FOLDERS)
def test_an_operation_does_not_bring_a_wiped_folder_back(context, maker):
    context.workspace.remove()
    with pytest.raises(FileNotFoundError):
        MAKERS_OF_FOLDERS[maker](context)
    assert not os.path.exists(context.workspace.root)


@pytest.mark.parametrize("mode", [0o755, 0o775])
def test_what_a_task_brought_back_is_replaced(context, mode):
    """As `mkdir -p "$TMPDIR"` does."""
    workspace = context.workspace
    disk = workspace.open()
    workspace.remove()
    os.makedirs(workspace.path("tasks", "m0", "tmp"))
    os.chmod(workspace.root, mode)
    assert not workspace.renew()
    assert workspace.open() != disk
    assert os.stat(workspace.root).st_mode & 0o777 == 0o700
    assert os.listdir(workspace.path("tasks")) == []


@pytest.mark.parametrize("part", ["tasks", "shards", "out", "inbox"])
def test_a_folder_that_lost_a_part_is_opened_anew(context, part):
    shutil.rmtree(context.workspace.path(part))
    assert not context.workspace.renew()
    context.workspace.open()
    assert context.workspace.renew()


@pytest.mark.parametrize("planted", ["link", "file", "open folder", "foreign folder"])
def test_a_planted_folder_is_refused_and_left_alone(tmp_path, planted):
    root, elsewhere = tmp_path / "job", tmp_path / "elsewhere"
    (elsewhere / "tasks").mkdir(parents=True)
    elsewhere.chmod(0o700)
    if planted == "link":
        root.symlink_to(elsewhere)
    elif planted == "file":
        root.touch(0o600)
    elif planted == "open folder":
        (elsewhere / "notes").touch()
        elsewhere.rename(root).chmod(0o777)
    elif os.getuid() == 0:
        os.chown(elsewhere.rename(root), 1, 1)
    else:
        pytest.skip("only root can give a folder away")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(Refusal, match="not private"):
        Workspace(str(tmp_path), "job").open()
    assert sorted(tmp_path.rglob("*")) == before
