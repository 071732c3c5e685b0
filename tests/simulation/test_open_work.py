"""Open work, and jobs that share a client's slots, in the seeded schedules of faults."""

import random
from collections import Counter

import pytest

from sshmr.scheduler import messages as m
from sshmr.scheduler.capacity import Account
from sshmr.sweep.batches import Batcher
from tests.simulation.referee import Violation
from tests.simulation.scenario import Scenario, draw_absence, draw_jobs
from tests.simulation.world import World, play_together


def play(seeds):
    worlds = (world for seed in seeds for world in play_together([*map(World, draw_jobs(seed))]))
    return sum((world.seen for world in worlds), Counter())


def test_every_invariant_holds():
    seen = play(range(600))
    turns = "MapAdded Dropped Wake Abandon Cancel cancelled crashed fill_disk"
    assert [turn for turn in turns.split() if not seen[turn]] == []


def test_a_detached_sweep_loses_no_host_however_often_its_caller_sleeps():
    for seed in range(150):
        sweep = play_together([*map(World, draw_absence(seed))])[0]
        assert sweep.seen["finished"] and not sweep.seen["Abandon"] + sweep.seen["Dropped"], seed


def test_a_host_that_is_overdrawn_is_noticed(monkeypatch):
    monkeypatch.setattr(Account, "admits", lambda account, claim: claim.may_grow)
    with pytest.raises(Violation, match=r"overdraw|GPUs"):
        play(range(600))


def test_a_job_that_is_not_woken_is_noticed(monkeypatch):
    monkeypatch.setattr(World, "_wake", lambda world, order: None)
    with pytest.raises(Violation, match=r"no slot idles|the job ends"):
        play(range(600))


def test_a_short_job_does_not_wait_for_the_end_of_a_long_one():
    def job(maps, start):
        offers = ((start, m.MapSpec((), (), 0)),) * maps
        return World(Scenario(0, m.Work({"a": 2}, is_open=True), m.Policy(), [], offers=offers))

    long, short = play_together([job(100, 0), job(2, 3)])
    assert short.now < 8 < 40 < long.now


def test_every_item_is_settled_once_however_batches_end():
    for seed in range(200):
        rng, settled, running = random.Random(seed), [], []
        wanted = sorted(rng.sample(range(300), rng.randrange(300)))
        batcher = Batcher(wanted)
        while batcher.unsettled:
            while len(running) < 4 and batcher.next_waiting is not None:
                running.append(batcher.take(4, 0))
            held = [item for batch in running for item in batcher.open_items(batch)]
            assert len(held) == len(set(held))
            batch = rng.choice(running)
            items = list(batch.held)
            done, kept = sorted(rng.randint(0, len(items)) for _ in range(2))
            batcher.give_back(batch, items[kept:])
            rival = rng.random() < 0.1  # which goes on with what was given back
            settled += filter(batcher.settle, items if rival else items[:done])
            batcher.note_pace(kept, rng.choice((1e-5, 0.01, 3)))
            rng.choice((batcher.isolate, batcher.suspect, len, len))(items[done : done + 2])
            if rng.random() < 0.7:
                batcher.give_back(batch, batch.held)
                running.remove(batch)
        assert sorted(settled) == wanted
