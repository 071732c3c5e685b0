"""Work whose maps are offered as it goes, as a sweep's are, in the seeded schedules of faults."""

import random
from collections import Counter
from dataclasses import replace

from sshmr.scheduler import messages as m
from sshmr.sweep.batches import Batcher
from tests.simulation.referee import require
from tests.simulation.scenario import draw
from tests.simulation.world import World

MAPS = 9


class OpenWorld(World):
    def _handle(self, event):
        super()._handle(event)
        while not self._ending and self.scheduler.wants_map:
            index, started = len(self.scheduler.ledger.maps), self.seen["RunMap"]
            offer = m.MapOffered(index) if index < MAPS else m.NoMoreMaps()
            super()._handle(offer)
            if index < MAPS and not self._ending:
                require(self.seen["RunMap"] == started + 1, "a map that was wanted starts at once")
                super()._handle(offer)  # a repeat, which must change nothing

    def _check_result(self):
        require(len(self.scheduler.ledger.parts()) == MAPS, "open work ends only once it is closed")


def test_open_work_keeps_every_invariant():
    seen = Counter()
    for scenario in map(draw, range(400)):
        work = m.Work(scenario.work.slots, (), (), is_open=True)
        seen += OpenWorld(replace(scenario, work=work)).play().seen
    assert seen["finished"] == 400
    assert all(seen[turn] for turn in ("crashed", "Abandon", "Revoked", "Cancel", "fill_disk"))


def test_every_item_is_settled_once_however_batches_end():
    for seed in range(200):
        rng, settled, running = random.Random(seed), [], []
        wanted = sorted(rng.sample(range(300), rng.randrange(300)))
        batcher = Batcher(300, wanted)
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
