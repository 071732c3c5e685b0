"""Tells a sick host from a bad item. It has no clock and does no I/O.

A failure is held back until its host has shown which it is. A success there clears the host. After
several failures in a row, the host gets no more, and one of the items is tried elsewhere. If it
fails alike there, the items are bad. If it succeeds, the host is sick, and they all run elsewhere.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from sshmr.sweep.outcomes import ItemProblem

HOLD_SECONDS = {True: 2, False: 30}  # by whether the host has ever succeeded
_HOSTS_OWN_FAULT = re.compile(r"MemoryError|out of memory|CUDA|cuDNN|NCCL|ImportError|No module")


@dataclass
class _History:
    has_succeeded: bool = False
    streak: int = 0  # of failures
    kind: object = None  # of the last of those
    enough: int = 3  # for a trial elsewhere
    held: dict[int, ItemProblem] = field(default_factory=dict)  # by position
    since: float = 0
    state: str = "trusted"  # or "on trial", or "sick"

    @property
    def kinds(self) -> set[object]:
        return set(map(_kind_of, self.held.values()))


def _kind_of(problem: ItemProblem) -> object:
    return problem.message.partition(":")[0], bool(_HOSTS_OWN_FAULT.search(problem.message))


class Health:
    def __init__(self, report: Callable[[int, ItemProblem], None], warn: Callable[[str], None]):
        self._report, self._warn = report, warn
        self._hosts: dict[str, _History] = defaultdict(_History)
        self._trials: dict[int, tuple[str, ItemProblem]] = {}  # by position: where it first failed
        self.reruns: list[tuple[int, str | None]] = []  # each with the host to avoid, for a trial

    def is_shunned(self, host: str) -> bool:
        return self._hosts[host].state != "trusted"

    def failed(self, position: int, problem: ItemProblem, now: float) -> None:
        if trial := self._trials.pop(position, None):
            history = self._hosts[trial[0]]
            history.state = "trusted"
            if history.kinds <= {_kind_of(problem)}:  # or this says nothing about the others
                history.streak, history.enough = 0, 4 * history.enough
                self._release(history)
            return self._report(position, problem)
        history = self._hosts[problem.host]
        history.since = history.since if history.held else now
        history.held[position], history.streak = problem, history.streak + 1
        history.kind = _kind_of(problem)

    def succeeded(self, host: str, positions: Collection[int]) -> None:
        history = self._hosts[host]
        history.has_succeeded, history.streak = True, 0
        if history.state == "trusted":
            self._release(history)
        for position in self._trials.keys() & positions if self._trials else ():
            suspect, problem = self._trials.pop(position)
            self._hosts[suspect].state = "trusted" if suspect == host else "sick"
            if suspect != host:
                why = f"they fail only there: {problem.message}"
                self._warn(f"{suspect} gets no more items, as {why}")

    def review(self, usable: Collection[str], is_done: Callable[[str], bool], now: float) -> None:
        """`is_done` tells whether a host has nothing more to run, from which to learn."""
        for host, history in [item for item in self._hosts.items() if item[1].held]:
            trusted = (one for one in usable if one != host and not self.is_shunned(one))
            others, first = [self._hosts[one] for one in trusted], next(iter(history.held))
            has_only_failed = is_done(host) and history.streak > 1
            is_telling = has_only_failed or _HOSTS_OWN_FAULT.search(history.held[first].message)
            fail_alike = all(one.streak and history.kinds <= {one.kind} for one in others)
            if not others or (history.state == "trusted" and fail_alike):
                self._release(history)
            elif history.state == "sick":
                self.reruns += [(position, None) for position in history.held]
                history.held = {}
            elif history.state == "on trial":
                continue
            elif history.streak >= history.enough or (is_telling and not history.has_succeeded):
                history.state, self._trials[first] = "on trial", (host, history.held.pop(first))
                self.reruns.append((first, host))
            elif is_done(host) or now - history.since > HOLD_SECONDS[history.has_succeeded]:
                self._release(history)

    def _release(self, history: _History) -> None:
        held, history.held = history.held, {}
        for position, problem in held.items():
            self._report(position, problem)
