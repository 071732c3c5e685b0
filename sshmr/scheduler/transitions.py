"""Every transition of a job.

A task waits in a queue, runs as one or more attempts, and is won by the first that finishes.
Only a winner's output is shipped to shards or collected. A consumer starts once its shard holds
the current winner of every producer. Lost data is made again only when something needs it: the
winner is revoked and the task queued, which may in turn reopen the shard that it reads.

Lasting decisions are facts. `State.decide` applies one to the ledger and puts it among the
commands, ahead of those that rely on it. A crash may keep any prefix of the facts, and `start`
repairs what a prefix leaves half done. Events name an attempt, a transfer or a session, and one
that names nothing in flight is stale and changes nothing.

The rules are in `tasks`, `transfers` and `hosts`. They change the `State`, and note
which hosts may have something new to do. After the event, those hosts start it.
"""

from collections.abc import Iterable

from sshmr.scheduler import hosts, tasks, transfers
from sshmr.scheduler import messages as m
from sshmr.scheduler.state import Failed, State


class Scheduler(State):
    ended = False

    @property
    def wants_map(self) -> bool:
        """Whether all the maps that were offered to any host have started."""
        return self.ledger.takes_offers and not self.offered.tasks

    def start(self, now: float, lost_parts: Iterable[str] = ()) -> list[m.Command]:
        """Begins or resumes the job, with every host down until its `HostUp`.

        `lost_parts` names tasks whose collected part is no longer on the coordinator's disk.
        """
        self.now = now
        self.decide(m.Began(self.ledger.epoch + 1))
        down = (name for name, host in self.hosts.items() if host.state == "down")
        self.deadlines = dict.fromkeys(down, now + self.rules.host_timeout)
        tasks.queue_maps(self)
        for name in lost_parts:
            self.decide(m.Revoked(name))
        for exchange in self.ledger.exchanges:
            self.begin_rounds(exchange)
            for shard in exchange.shards.values():
                self.offer(shard)
            transfers.place_when_due(self, exchange)
        return self.handle(m.Tick(now))

    def handle(self, event: m.Event) -> list[m.Command]:
        if self.ended:
            return []
        try:
            self._dispatch(event)
            self._settle()
        except Failed as failed:
            self.ended = True
            self.commands += failed.args
        commands, self.commands = self.commands, []
        return commands

    def stop(self) -> list[m.Wake]:
        """Gives the job's slots back, however it has ended. Its tasks must have been cancelled."""
        self.ended = True
        for attempt in list(self.attempts):
            self.end_attempt(attempt)
        for host in self.hosts.values():
            self.set_waiting(host, False)
        return [command for command in self.commands if isinstance(command, m.Wake)]

    def _dispatch(self, event: m.Event) -> None:
        match event:
            case m.Shipped() | m.PartCollected() | m.TransferFailed():
                if transfer := self.end_transfer(event.transfer):
                    transfers.on_ended(self, transfer, event)
            case m.Tick():
                hosts.on_tick(self, event.now)
                transfers.end_pauses(self)
                if self.rules.speculate:
                    tasks.back_up_stragglers(self)
            case m.TaskFinished():
                if attempt := self.end_attempt(event.attempt):
                    tasks.on_finished(self, attempt, event)
            case m.TaskFailed():
                if attempt := self.end_attempt(event.attempt):
                    tasks.on_failed(self, attempt, event.problem)
            case m.HostUp():
                hosts.on_up(self, self.hosts[event.host], event)
            case m.HostDown():
                hosts.on_down(self, self.hosts[event.host], event.session)
            case m.HostAbsent() if self.hosts[event.host].state == "joining":
                hosts.lose(self, [self.hosts[event.host]])
            case m.HostShunned():
                self.hosts[event.host].full = event.is_shunned
                self.mark_ready(self.hosts.values())
            case m.SlotFreed():
                self.mark_ready([self.hosts[event.host]])
            case m.MapOffered() if self.ledger.takes_offers and event.index == self.ledger.offers:
                tasks.offer_map(self, event)
            case m.NoMoreMaps() if self.ledger.takes_offers:
                self.decide(m.Closed())

    def _settle(self) -> None:
        if self.ledger.outstanding == 0 and self.parts_unverified:
            transfers.confirm_parts(self)
        while self.ready:
            host, _ = self.ready.popitem()
            if host.retired:
                transfers.drop_retired(self, host)
            tasks.fill_slots(self, host)
            transfers.send(self, host)
        if self.ledger.outstanding == 0 and not self.parts_unverified:
            if not all(exchange.reconciles() for exchange in self.ledger.exchanges):
                raise Failed(m.Abort("mismatch"))
            self.ended = True
            self.commands.append(m.Finish())
