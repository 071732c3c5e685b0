"""Particular turns of events, and what the scheduler should make of them."""

import pytest
from msgspec.structs import replace

from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from tests.simulation.machine import Machine
from tests.simulation.scenario import HOST_TIMEOUT, Scenario
from tests.simulation.world import World

HOSTS = ("a", "b", "c")


def scenario(own, shuffle, speculate=False, route="direct", **details):
    maps = tuple(m.MapSpec((n,), (HOSTS[n % 3],) if own else (), 100) for n in range(6))
    work = m.Work(dict.fromkeys(HOSTS, 1), maps, (shuffle,))
    rules = m.Policy(host_timeout=HOST_TIMEOUT, speculate=speculate, shuffle=route)
    return Scenario(0, work, rules, **{"faults": [], **details})


def test_backups_outrun_a_slow_host_in_both_phases():
    plain, backed_up = (
        World(scenario(False, m.ShuffleSpec(3), speculate, slow_host="a")).play()
        for speculate in (False, True)
    )
    assert any(fact.host == "a" for fact in plain.journal if isinstance(fact, m.Won))
    assert all(fact.host != "a" for fact in backed_up.journal if isinstance(fact, m.Won))
    assert backed_up.now < plain.now


def test_only_a_partition_that_may_be_split_is_split():
    fixed, free = (
        World(scenario(True, m.ShuffleSpec(4, may_split), skewed=True)).play()
        for may_split in (False, True)
    )
    assert not fixed.seen["Divided"]
    assert [fact.task for fact in free.journal if isinstance(fact, m.Divided)] == ["r1-00000"]


def adaptive(reducer, record_bytes):
    """The facts and commands of a job with three partitions, in order."""
    story, shuffle = [], m.ShuffleSpec(3, reducer=reducer, adaptive=True)

    class Recording(Scheduler):
        def handle(self, event):
            story.extend(commands := super().handle(event))
            return commands

    World(scenario(True, shuffle, route="auto", record_bytes=record_bytes), Recording).play()
    return story


@pytest.mark.parametrize(("reducer", "tasks"), [("built-in", 1), ("function", 1), ("command", 3)])
def test_a_small_shuffle_goes_to_one_host_without_a_login(reducer, tasks):
    story = adaptive(reducer, 10)
    reduces = [order for order in story if isinstance(order, m.RunReduce)]
    assert (len(reduces), len({order.host for order in reduces})) == (tasks, 1)
    assert [order.direct for order in story if isinstance(order, m.Ship)] == [False] * 3


def test_a_large_shuffle_takes_every_host_and_overlaps_the_maps():
    story = adaptive("built-in", 100 << 20)
    kinds = list(map(type, story))
    assert {order.host for order in story if isinstance(order, m.RunReduce)} == set(HOSTS)
    assert all(order.direct for order in story if isinstance(order, m.Ship))
    assert m.RunMap in kinds[kinds.index(m.Ship) :]


def test_a_wiped_disk_costs_nothing_once_its_pieces_have_arrived():
    calm = World(scenario(True, m.ShuffleSpec(1))).play()
    before_the_reduce = len(HOSTS) + calm.seen["RunMap"] + calm.seen["Ship"]
    faults = [(before_the_reduce, "wipe", "c")]
    world = World(scenario(True, m.ShuffleSpec(1), faults=faults)).play()
    assert world.seen["DiskSeen"] == len(HOSTS) + 1
    assert world.seen["RunMap"] == 6


def test_sums_that_do_not_match_fail_the_job():
    work = m.Work({"a": 1}, (m.MapSpec((0,), (), 100),), (m.ShuffleSpec(1),))
    machine = Machine("a", Scenario(0, work, m.Policy(), []))
    scheduler = Scheduler(work, m.Policy())
    scheduler.start(0)
    run_map = scheduler.handle(m.HostUp("a", 1, "disk"))[-1]
    ship = scheduler.handle(machine.run_map(run_map, salt=0))[-1]
    run_reduce = scheduler.handle(machine.accept(ship, machine.pack(ship)))[-1]
    forgetful = replace(machine.run_reduce(run_reduce, salt=0), consumed=m.Tally())
    collect = scheduler.handle(forgetful)[-1]
    assert scheduler.handle(m.PartCollected(collect.transfer))[-1] == m.Abort("mismatch")
    assert scheduler.handle(m.Tick(1)) == []
