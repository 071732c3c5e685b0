"""Simulates a large job without faults, and one a tenth its size, and compares their cost."""

import argparse
import random
import sys
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from sshmr.job.plan import MAX_TASK_BYTES, plan_shuffles
from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m

SLOTS = 4
TICK_SECONDS = 0.1
TASK_TICKS, COPY_TICKS = (50, 150), (1, 3)
OUTPUT = m.Tally(100_000, MAX_TASK_BYTES // 8)
LIMIT = 2.0


class Cost(NamedTuple):
    partitions: int
    attempts: int
    events: int
    spent: float  # in the scheduler alone, by the meter given
    counts: Counter  # of the commands and facts, by kind
    sizes: Counter  # their bytes


def size_of(command):
    """Its bytes as JSON. Of a shipment's outputs, only the attempts are sent."""
    if isinstance(command, m.Ship):
        attempts = [output.attempt for output in command.outputs]
        command = msgspec.structs.replace(command, outputs=attempts)
    return len(msgspec.json.encode(command))


def simulate(hosts, maps, shared=False, meter=time.process_time):
    slots = {f"h{n}": SLOTS for n in range(hosts)}
    names = tuple(slots)
    specs = tuple(
        m.MapSpec((n,), names if shared else (names[n % hosts],), MAX_TASK_BYTES)
        for n in range(maps)
    )
    (shuffle,) = plan_shuffles(
        [{"reducers": None, "total_order": False, "reducer": "command"}], slots
    )
    everything = m.Tally(OUTPUT.records * maps, OUTPUT.size * maps)
    rng, due = random.Random(0), defaultdict(list)
    due[0] = [m.HostUp(name, 1, "disk") for name in names]
    began = meter()
    scheduler = Scheduler(m.Work(slots, specs, (shuffle,)), m.Policy(shuffle="auto"))
    scheduler.start(0.0)
    spent = meter() - began
    tick = events = attempts = 0
    counts, sizes = Counter(), Counter()
    while due:
        # A tick's events are timed together, so that reading the meter costs next to nothing.
        batch = [m.Tick(tick * TICK_SECONDS), *due.pop(tick, ())]
        began = meter()
        commands = [command for event in batch for command in scheduler.handle(event)]
        spent += meter() - began
        events += len(batch)
        for command in commands:
            ticks = COPY_TICKS
            counts[type(command).__name__] += 1
            sizes[type(command).__name__] += size_of(command)
            match command:
                case m.Ship():
                    share = OUTPUT.records * len(command.outputs) // shuffle.partitions
                    reply = m.Shipped(command.transfer, dict.fromkeys(command.partitions, share))
                case m.RunMap() | m.RunReduce():
                    # Only the sum of what the reduces read is checked, so the first reports it all.
                    read = everything if command.task == "r1-00000" else m.Tally()
                    reply, ticks = m.TaskFinished(command.attempt, OUTPUT, read), TASK_TICKS
                    attempts += 1
                case m.Collect():
                    reply = m.PartCollected(command.transfer)
                case m.Finish():
                    return Cost(shuffle.partitions, attempts, events, spent, counts, sizes)
                case _:
                    continue
            due[tick + rng.randint(*ticks)].append(reply)
        tick += 1
    raise AssertionError("the job did not finish")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.scale", description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--maps", type=int, default=100_000)
    parser.add_argument("--shared", action="store_true", help="every host can read every file")
    options = parser.parse_args()
    per_event = []
    for divisor in (10, 1):
        hosts, maps = options.hosts // divisor, options.maps // divisor
        cost = simulate(hosts, maps, options.shared)
        per_event.append(cost.spent / cost.events)
        print(
            f"{hosts:,} hosts, {maps:,} maps, {cost.partitions} partitions: "
            f"{cost.events:,} events, {cost.spent:.1f} CPU seconds in the scheduler, "
            f"{per_event[-1] * 1e6:.1f} µs an event\n  "
            + ", ".join(f"{kind} {size / 1e6:,.2f} MB" for kind, size in cost.sizes.most_common(5)),
            flush=True,
        )
    ratio = per_event[1] / per_event[0]
    print(f"ratio {ratio:.2f}, limit {LIMIT:.2f}")
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
