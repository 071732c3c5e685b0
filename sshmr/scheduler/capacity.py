"""A client has one account of each host, from which all of its jobs draw slots, GPUs and memory.

A job that finds a host full waits in that host's line. It may take only what leaves enough for a
task of each job that holds fewer slots, or as many and has waited longer. So jobs take turns, and
none is starved.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from sshmr.scheduler.messages import Needs


@dataclass(eq=False, slots=True, repr=False)
class Claim:
    """One job's use of one host."""

    job: str
    slots: int  # the most that the job may hold there at once
    needs: Needs
    gpus: tuple[str, ...] = ()  # that it may use
    held: int = 0

    @property
    def may_grow(self) -> bool:
        return self.held + self.needs.cpus <= self.slots


@dataclass(eq=False, slots=True, repr=False)
class Account:
    """What one host has given out. It has as many slots as the job on it with the most."""

    used: int = 0
    ram: int = 0
    all_ram: int = 0
    gpus: set[str] = field(default_factory=set)
    holders: dict[Claim, None] = field(default_factory=dict)
    line: dict[Claim, None] = field(default_factory=dict)

    def admits(self, claim: Claim) -> bool:
        """Whether the job could start a task now."""
        order = sorted({**self.line, claim: None}, key=lambda one: one.held)
        due = [one.needs for one in order[: order.index(claim) + 1]]
        cpus, gpus, ram = map(sum, zip(*due, strict=True))
        return (
            claim.may_grow
            and any(self.used + cpus <= one.slots for one in (claim, *self.holders))
            and not (claim.needs.ram and self.ram + ram > self.all_ram)
            and not (claim.needs.gpus and gpus > len(set(claim.gpus) - self.gpus))
        )

    def take(self, claim: Claim) -> tuple[str, ...]:
        """Returns the task's GPUs."""
        self.line.pop(claim, None)
        self.holders[claim] = None
        gpus = tuple(gpu for gpu in claim.gpus if gpu not in self.gpus)[: claim.needs.gpus]
        self.gpus.update(gpus)
        self._count(claim, 1)
        return gpus

    def give_back(self, claim: Claim, gpus: tuple[str, ...]) -> None:
        self.gpus.difference_update(gpus)
        self._count(claim, -1)
        if not claim.held:
            del self.holders[claim]

    def _count(self, claim: Claim, tasks: int) -> None:
        self.used += tasks * claim.needs.cpus
        claim.held += tasks * claim.needs.cpus
        self.ram += tasks * claim.needs.ram

    def set_waiting(self, claim: Claim, is_waiting: bool) -> str | None:
        """Joins or leaves the line. Returns the job whose turn it now is, if there is room."""
        if is_waiting and claim.may_grow:
            self.line[claim] = None
        else:
            self.line.pop(claim, None)
        return next((one.job for one in self.line if self.admits(one)), None)


class Capacity(defaultdict[str, Account]):
    """By host."""

    def __init__(self) -> None:
        super().__init__(Account)
