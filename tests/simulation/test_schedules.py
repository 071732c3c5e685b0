"""The real scheduler, in seeded schedules of faults. docs/simulation.md says what is modelled."""

from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from tests.simulation.faults import FAULTS
from tests.simulation.scale import simulate
from tests.simulation.scenario import draw
from tests.simulation.world import World

CHUNK = 500
RARE_TURNS = [
    *(
        "Abandon",
        "Cancel",
        "Coalesced",
        "Divided",
        "DropShard",
        "Revoked",
        "Skipped",
        "crashed",
        "stale",
    ),
    *(f"failed: {cause}" for cause in ("lost-input", "no-hosts", "task", "transfer")),
]


def play(scenario, **options):
    try:
        return World(scenario, **options).play()
    except Exception as error:
        pytest.fail(f"{error!r} in {scenario}\nsee python -m tests.simulation --trace SEED")


@pytest.mark.parametrize("first", range(0, 2000, CHUNK))
def test_seeded_schedules_keep_every_invariant(first):
    seen = Counter()
    for seed in range(first, first + CHUNK):
        seen += play(draw(seed)).seen
    assert seen["finished"] == CHUNK
    assert [name for name in [*FAULTS, *RARE_TURNS] if not seen[name]] == []


@pytest.mark.parametrize("first", [0, 12])
def test_the_coordinator_may_crash_at_each_journal_write(first):
    for seed in range(first, first + 12):
        scenario = replace(draw(seed), crashes=())
        for write in range(1, play(scenario).writes + 1):
            assert play(replace(scenario, crashes=(write,))).seen["crashed"] == 1


def test_parts_that_stay_on_their_hosts_are_confirmed_after_the_last_task():
    for scenario in map(draw, range(CHUNK)):
        play(replace(scenario, rules=msgspec.structs.replace(scenario.rules, keep_remote=True)))


def test_equal_events_give_equal_commands():
    def story(seed):
        lines = []
        play(draw(seed), trace=lambda *words: lines.append(words))
        return lines

    for seed in range(30):
        assert story(seed) == story(seed)


@pytest.mark.parametrize("shared", [False, True])
def test_copies_grow_slower_than_pieces(shared):
    hosts, maps = 40, 2000
    cost = simulate(hosts, maps, shared)
    assert cost.attempts == maps + cost.partitions
    assert cost.events < maps * hosts / 4


@pytest.mark.parametrize("maps", [200, 4000])
def test_no_message_grows_with_the_maps_but_a_shipment_s_names(maps):
    hosts = 20
    cost = simulate(hosts, maps)
    names = 20 * maps * hosts  # each output's, once for each host that it goes to
    for kind, size in cost.sizes.items():
        assert size <= 350 * cost.counts[kind] + names * (kind == "Ship"), kind
