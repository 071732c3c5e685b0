from hypothesis import given, settings
from hypothesis import strategies as st

from sshmr.job import plan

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
        return plan.Sighting(host, {"identity": identity, "size": 1, "ends": "e"}, name)

    sightings = [
        seen("a", "x", "1"),
        seen("b", "link", "2"),
        seen("b", "x", "2"),
        seen("c", "y", "3"),
    ]
    assert sorted(file.hosts for file in plan.distinct_files(sightings, [])) == [("a", "b"), ("c",)]
