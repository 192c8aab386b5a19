"""Lists every background job of a worker or a relay. To add a kind of job, add it here.

- Work that some write calls for is a chore. Declare a `Chore` (`records/chores.py`), insert one
  with that write, and add the `Duty` that does it to `_duties`.
- Anything else is a function that loops for ever. Add it to `taking` or to `others`.

`processes/supervisor.py` runs each job in a task of its own, and starts it again after an error.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from handoff_mq.admin.monitor import Monitor
from handoff_mq.brokers.port import Transport
from handoff_mq.engine import Engine
from handoff_mq.limits.ticket_caller import TicketCaller
from handoff_mq.ordering.sequencer import Sequencer
from handoff_mq.processes.relay import Relay
from handoff_mq.processes.worker import Worker, make_schedulers
from handoff_mq.records.status import DeliveryStatus
from handoff_mq.relay.lost_messages import LossFinder
from handoff_mq.relay.pruning import keep_pruning
from handoff_mq.remote.neighbours import Neighbours
from handoff_mq.settings import EMBEDDED
from handoff_mq.store.chores import Chores, Duty
from handoff_mq.store.expiry import Expirer
from handoff_mq.store.lapsed_leases import Rescuer
from handoff_mq.store.watcher import Watcher
from handoff_mq.waits.waking import Waker
from handoff_mq.worker.notices import Notifier

Job = Callable[[], Awaitable[None]]


class Jobs:
    """The background jobs of one process."""

    def __init__(
        self,
        engine: Engine,
        watcher: Watcher,
        transport: Transport,
        worker: Worker,
        relay: Relay | None,
    ) -> None:
        repository, registry = engine.repository(), engine.registry
        self._engine = engine
        self._repository = repository
        self._watcher = watcher
        self._transport = transport
        self._worker = worker
        self._relay = relay
        service, signer = engine.settings.service, engine.payloads.signer
        self.neighbours = Neighbours(repository, service, signer, transport, worker.heartbeat.poke)
        self.monitor = Monitor(engine.repository, engine.counters, watcher, registry.pagers)
        self.schedulers = make_schedulers(engine)
        self.notifier = (
            Notifier(registry.on_dead, repository, engine.outbox) if registry.on_dead else None
        )
        self.chores = Chores(repository, watcher, list(self._duties()))

    def _duties(self) -> Iterator[Duty]:
        """Yields a duty for each kind of chore that this process does."""
        engine, repository, settings = self._engine, self._repository, self._engine.settings
        yield Waker(repository, engine.payloads, settings.lease_ms).duty
        yield Sequencer(repository, bool(settings.transit)).duty
        if self._relay and settings.broker != EMBEDDED:
            yield self._relay.receipt_sender.duty
        if self.notifier:
            yield self.notifier.duty
        yield TicketCaller(repository, engine.registry.limits).duty

    def taking(self) -> Iterator[Job]:
        """Yields the jobs that take work on. A shutdown stops these before its grace period."""
        worker = self._worker
        leased = self._watcher.view(worker.holds)
        yield worker.dispatcher.run
        yield Rescuer(self._engine.leases, leased, lambda name: worker.runners[name].policy).run
        yield worker.announce
        yield worker.heed_pauses
        yield worker.lingerers.run
        yield from (intake.run for intake in worker.intakes.values())
        yield from (scheduler.run for scheduler in self.schedulers)

    def others(self) -> Iterator[Job]:
        """Yields the jobs that go on through the grace period, for the handlers that still run."""
        engine, repository, watcher = self._engine, self._repository, self._watcher
        yield watcher.run
        yield watcher.listen
        yield Expirer(repository, watcher).run
        yield self.monitor.run
        yield from self.chores.jobs
        if self._worker.runners:
            yield self._worker.cancellations.run
            yield partial(engine.leases.stand_by, self._worker.reconsider)
        if relay := self._relay:
            sending = watcher.view(lambda queue: queue.is_relayed(DeliveryStatus.SENDING))
            yield relay.shipper.run
            yield Rescuer(engine.leases, sending).run
            yield LossFinder(repository, watcher, self._transport).run
            if engine.prunes:
                yield partial(keep_pruning, repository, engine.settings.retention_ms)
            if relay.sweeper:
                yield relay.sweeper.run
            for address in relay.addresses:
                yield partial(self._transport.consume, address, lambda: None)
        if engine.settings.transit:
            yield self.neighbours.run
        if self.notifier:
            yield self.notifier.keep_declared
