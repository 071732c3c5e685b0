"""What can go wrong. Each fault takes the world and the machine that it strikes."""

from math import inf


def false_death(world, machine):
    world.break_link(machine)


def outage(world, machine):
    world.break_link(machine, away=world.rng.uniform(0, 2))


def one_way_link(world, machine):
    world.break_link(machine, state=world.rng.choice(("deaf", "mute")))


def reboot(world, machine):
    machine.boots += 1
    outage(world, machine)


def wipe(world, machine):
    machine.disk += 1
    machine.outputs.clear()
    machine.shards.clear()
    machine.full = False
    reboot(world, machine)


def sleep(world, machine):
    """The coordinator's laptop is closed. Its clock stands still, and every connection ends."""
    for other in world.machines.values():
        world.break_link(other)


def fail_task(world, machine):
    world.mishaps["task"] += 1


def fail_copy(world, machine):
    world.mishaps["copy"] += 1


def garble_copy(world, machine):
    world.mishaps["garble"] += 1


def damage_output(world, machine):
    """A map's output, a reduce's, or a part that is yet to be collected."""
    if machine.outputs:
        del machine.outputs[world.rng.choice(list(machine.outputs)[-3:])]


def damage_shard(world, machine):
    if shards := [pieces for pieces in machine.shards.values() if pieces]:
        pieces = world.rng.choice(shards)
        del pieces[world.rng.choice(list(pieces))]


def interrupt_and_lose_part(world, machine):
    if world.parts:
        del world.parts[world.rng.choice(list(world.parts))]
    world.end_run("interrupted")


def lose_host(world, machine):
    world.break_link(machine, away=inf)


def long_outage(world, machine):
    """It ends near the host's deadline, on either side."""
    world.break_link(machine, away=world.rules.host_timeout + world.rng.uniform(-2, 2))


def blackout(world, machine):
    for other in world.machines.values():
        long_outage(world, other)


def fill_disk(world, machine):
    machine.full = True


def fill_disk_to_the_brim(world, machine):
    """Not even a bundle can be packed."""
    machine.full = machine.brimful = True


def spoil_disk(world, machine):
    """Every output that is written from now on is damaged."""
    machine.spoils = True


def block_peer(world, machine):
    machine.blocked.add(world.rng.choice(list(world.machines)))


def fail_every_task(world, machine):
    machine.failure = world.rng.choice(("error", "error", "refused"))


def spoil_file(world, machine):
    files = [file for spec in world.work.maps for file in spec.files]
    for file in world.rng.sample(files, min(1, len(files))):
        for holder in world.rng.choice(([machine], world.machines.values())):
            holder.bad_files.add(file)


def flap(world, machine):
    machine.after_connecting = false_death
    false_death(world, machine)


def wipe_after_every_task(world, machine):
    machine.after_a_task = wipe


def _by_name(*faults):
    return {fault.__name__: fault for fault in faults}


PASSING = _by_name(
    false_death,
    outage,
    one_way_link,
    reboot,
    wipe,
    sleep,
    fail_task,
    fail_copy,
    garble_copy,
    damage_output,
    damage_shard,
    interrupt_and_lose_part,
)
# These last until the job fails and its user mends them.
LASTING = _by_name(
    lose_host,
    long_outage,
    blackout,
    fill_disk,
    fill_disk_to_the_brim,
    spoil_disk,
    block_peer,
    fail_every_task,
    spoil_file,
    flap,
    wipe_after_every_task,
)
FAULTS = PASSING | LASTING
