"""The simulation is worth something only if it notices a scheduler that lacks a guard."""

import pytest
from msgspec.structs import replace

from sshmr.scheduler import Scheduler
from sshmr.scheduler import messages as m
from sshmr.scheduler.ledger import Exchange, Ledger, Outbox
from tests.simulation import referee
from tests.simulation.scenario import Scenario, draw
from tests.simulation.world import World


def assert_caught(rule, make_scheduler=Scheduler, draw=draw):
    """Some schedule breaks the rule. Others may trip over the missing guard in other ways."""
    broken = set()
    for seed in range(2000):
        try:
            World(draw(seed), make_scheduler).play()
        except referee.Violation as violation:
            if rule in str(violation):
                return
            broken.add(str(violation))
    pytest.fail(f"no schedule broke {rule!r}, only {broken}")


def test_3_a_backup_that_finishes_second_must_not_win():
    class KeepsRivals(Scheduler):
        def cancel_attempts(self, task):
            pass

    assert_caught("invariant 3: a task has one winner", KeepsRivals)


def test_3_a_revoked_output_must_not_be_shipped(monkeypatch):
    monkeypatch.setattr(Outbox, "strike", lambda outbox, entry: None)
    assert_caught("invariant 3: only winners are shipped")


def test_4_the_end_of_an_old_connection_must_be_ignored():
    class IgnoresSessions(Scheduler):
        def handle(self, event):
            if isinstance(event, m.HostDown):
                event = replace(event, session=self.hosts[event.host].session)
            return super().handle(event)

    assert_caught("invariant 4", IgnoresSessions)


def test_4_a_second_report_of_an_attempt_must_be_ignored():
    class BelievesRepeats(Scheduler):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.past = {}

        def end_attempt(self, name):
            return self.past.setdefault(name, super().end_attempt(name))

    assert_caught("invariant 4", BelievesRepeats)


def test_5_a_copy_that_scp_called_done_must_not_count():
    class TrustsScp(Scheduler):
        def handle(self, event):
            refused = isinstance(event, m.TransferFailed) and event.problem.kind == "damaged"
            if refused and event.transfer.startswith("c") and not event.problem.attempt:
                event = m.Shipped(event.transfer)
            return super().handle(event)

    assert_caught("invariant 5", TrustsScp)


def test_7_reduces_of_a_superseded_version_must_be_redone(monkeypatch):
    monkeypatch.setattr(Ledger, "_readers_of_other_version", lambda *_: [])
    assert_caught("invariant 7")


def test_7_the_records_alone_show_mixed_versions(monkeypatch):
    """With no referee, and without the scheduler's own last check of the sums."""
    monkeypatch.setattr(Ledger, "_readers_of_other_version", lambda *_: [])
    monkeypatch.setattr(Exchange, "reconciles", lambda exchange: True)
    monkeypatch.setattr(referee, "require", lambda condition, rule: None)
    monkeypatch.delitem(referee.CHECKS, m.Revoked)

    def wipe_during_the_reduces(seed):
        maps = tuple(m.MapSpec((n,), (), 100) for n in range(3))
        work = m.Work(dict.fromkeys("abc", 1), maps, (m.ShuffleSpec(3),))
        return Scenario(seed, work, m.Policy(), [(12 + seed % 8, "wipe", "a")])

    assert_caught("the result is that of each task run once", draw=wipe_during_the_reduces)
