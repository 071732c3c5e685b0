import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.errors import BadInputPath
from sshmr.job import plan
from sshmr.job.listed_files import ListedFile, distinct_files

SLOTS = {"a": 1, "b": 16}
FILE = st.builds(
    lambda size, splittable, hosts: plan.PlannedFile(
        {
            host: {"size": size, "splittable": splittable, "compressed": not splittable}
            for host in hosts
        }
    ),
    st.integers(0, 100) | st.integers(0, 1 << 31),
    st.booleans(),
    st.sampled_from([["a"], ["b"], ["a", "b"], [plan.COORDINATOR]]),
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(FILE, max_size=12), st.booleans(), st.booleans())
def test_tasks_cover_each_byte_once_on_hosts_that_have_it(files, repeatable, whole):
    if repeatable:
        tasks = plan.plan_repeatable_maps(files, whole)
    else:
        tasks = plan.plan_maps(files, SLOTS, whole)
    assert all(len({files[part.file].hosts for part in task}) == 1 for task in tasks)
    for number, file in enumerate(files):
        parts = sorted(part for task in tasks for part in task if part.file == number)
        assert [part.start for part in parts] == [0, *(part.end for part in parts[:-1])]
        assert parts[-1].end == file.first["size"]
        assert (file.first["splittable"] and not whole) or len(parts) == 1


def test_copies_join_through_a_name_or_an_identity():
    def seen(host, name, identity):
        return ListedFile(host, {"identity": identity, "size": 1, "ends": "e"}, name)

    listed = [
        seen("a", "x", "1"),
        seen("b", "link", "2"),
        seen("b", "x", "2"),
        seen("c", "y", "3"),
    ]
    assert sorted(file.hosts for file in distinct_files(listed, [])) == [("a", "b"), ("c",)]


def test_a_mounted_file_is_known_while_it_grows_and_on_its_server():
    def seen(host, identity, size, age):
        file = {"identity": identity, "inode": 7, "size": size, "ends": "", "path": "a"}
        return ListedFile(host, {**file, "real_path": "/srv/logs/a", "mtime_ns": now - age})

    now, hour = time.time_ns(), 3600 * 10**9
    client = "network:7:5:1:/logs/a"
    for pair in (
        [seen("a", client, 5, 0), seen("b", "network:7:6:2:/logs/a", 6, 0)],
        [seen("server", "boot:1:7", 5, hour), seen("b", client, 5, hour)],
    ):
        with pytest.raises(BadInputPath, match="the very same file"):
            distinct_files([], pair)
    others = [seen("a", client, 5, hour), seen("b", "network:7:6:2:/logs/a", 6, hour)]
    assert len(distinct_files([], others)) == 2
