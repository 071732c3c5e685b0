"""A client's one account of each host, from which all of its jobs draw their slots.

A job that finds a host full waits in that host's line, and only the first in line may take a slot.
Having taken one, it goes to the back. So jobs take turns, and none is starved.
"""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True, repr=False)
class Claim:
    """One job's use of one host."""

    job: str
    slots: int  # the most that the job may hold there at once
    cpus: int = 1  # the slots that each of its tasks takes
    held: int = 0


@dataclass(eq=False, slots=True, repr=False)
class Account:
    """One host's slots. It has as many as the job on it that was given the most."""

    used: int = 0
    holders: dict[Claim, None] = field(default_factory=dict)
    line: dict[Claim, None] = field(default_factory=dict)

    def _fits(self, claim: Claim) -> bool:
        needed = self.used + claim.cpus
        return needed <= claim.slots or any(needed <= other.slots for other in self.holders)

    def admits(self, claim: Claim) -> bool:
        """Whether the job could take a slot now."""
        is_first = next(iter(self.line), claim) is claim
        return claim.held < claim.slots and is_first and self._fits(claim)

    def take(self, claim: Claim) -> None:
        self.line.pop(claim, None)
        self.holders[claim] = None
        self.used, claim.held = self.used + claim.cpus, claim.held + claim.cpus

    def give_back(self, claim: Claim) -> None:
        self.used, claim.held = self.used - claim.cpus, claim.held - claim.cpus
        if not claim.held:
            del self.holders[claim]

    def set_waiting(self, claim: Claim, is_waiting: bool) -> str | None:
        """Joins or leaves the line. Returns the job whose turn it now is, if there is room."""
        if is_waiting and claim.held < claim.slots:
            self.line[claim] = None
        else:
            self.line.pop(claim, None)
        first = next(iter(self.line), None)
        return first.job if first and self._fits(first) else None


class Capacity(defaultdict[str, Account]):
    """By host."""

    def __init__(self) -> None:
        super().__init__(Account)
