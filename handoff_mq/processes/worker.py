"""Puts a worker together: the runners, what feeds them, and what reports on them."""

import asyncio
from collections import Counter
from functools import partial

from handoff_mq.brokers.port import Transport
from handoff_mq.concurrency.clock import GLANCE, GRACE, ticks
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.engine import Engine
from handoff_mq.errors import MissingKey
from handoff_mq.inbox.inbox import Inbox
from handoff_mq.inbox.intake import Intake
from handoff_mq.outbox.access import Direct
from handoff_mq.processes.relay import make_quarantine
from handoff_mq.records.queues import Queue
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.imports import Importer
from handoff_mq.remote.transit.port import Transit
from handoff_mq.schedules.scheduler import Scheduler
from handoff_mq.store.presence import Offer, Running
from handoff_mq.store.watcher import Watcher
from handoff_mq.waits.lingering import Lingerers
from handoff_mq.worker.admission import Admission
from handoff_mq.worker.dispatcher import Dispatcher
from handoff_mq.worker.executor import Executor
from handoff_mq.worker.handler_runner import HandlerRunner
from handoff_mq.worker.heartbeat import Heartbeat
from handoff_mq.worker.memory import Memory
from handoff_mq.worker.runner import Runner
from handoff_mq.worker.shim import MISSING_KEY_PAUSE_MS, Shim
from handoff_mq.worker.sink_runner import SinkRunner
from handoff_mq.worker.specs import ConsumerSpec, SinkSpec
from handoff_mq.worker.watchdog import Watchdog
from handoff_mq.worker.winding_up import Cancellations

_MOST_REPORTED = 1000
_BRIEF_MS = 500
"""A heartbeat lists only the work that has run for longer than this."""
_RECONNECT_MS = 3000  # after an outage, the lease keeper may be back a little after the worker


def make_inbox(
    engine: Engine, transit: Transit | None = None, dispatcher: Dispatcher | None = None
) -> Inbox:
    repository, settings, quarantine = engine.repository(), engine.settings, make_quarantine(engine)
    copies = Copies(repository, engine.payloads, transit)
    importer = Importer(repository, settings, engine.payloads, quarantine, copies)
    return Inbox(repository, settings, quarantine, importer, dispatcher)


def make_schedulers(engine: Engine) -> list[Scheduler]:
    specs = engine.registry.schedules.values()
    return [Scheduler(spec, specs, engine.outbox, engine.leases, engine.observer) for spec in specs]


def _make_runner(engine: Engine, spec: ConsumerSpec | SinkSpec, lingerers: Lingerers) -> Runner:
    registry, limit = engine.registry, engine.settings.max_message_bytes
    shim = partial(Shim, spec.route, engine.repository(), engine.payloads, limit)
    if isinstance(spec, SinkSpec):
        return SinkRunner(spec, registry, shim(), engine.leases)
    checks = shim(registry.refreshers.get(spec.route.name), spec.falls_back)
    return HandlerRunner(
        *(spec, registry, checks, engine.outbox, engine.leases, engine.observer),
        *(engine.unreachable_at, lingerers),
    )


class Worker:
    """Runs the application's sinks and, if `consumers`, its handlers."""

    def __init__(
        self,
        engine: Engine,
        watcher: Watcher,
        transport: Transport,
        transit: Transit | None,
        *,
        consumers: bool,
    ) -> None:
        repository, settings, leases = engine.repository(), engine.settings, engine.leases
        handlers = engine.registry.consumers if consumers else {}
        specs = handlers | engine.registry.sinks
        self._engine = engine
        self._watcher = watcher
        self.lingerers = Lingerers(repository, watcher, self._has_room_to_linger)
        self.runners = {n: _make_runner(engine, spec, self.lingerers) for n, spec in specs.items()}
        self.heartbeat = Heartbeat(
            engine.repository, self._offers, self._hindrances, self._longest_running, self._paused
        )
        memory = Memory(settings.max_worker_bytes, settings.max_state_bytes)
        self.admission = Admission(self.runners, memory, leases, watcher, self.heartbeat.poke)
        executor = Executor(
            self.runners, self.admission.slots, repository, engine.outbox, engine.observer
        )
        dispatcher = self.dispatcher = Dispatcher(
            repository, self.admission, executor, settings.lease_ms
        )
        self.watchdog = Watchdog(leases, engine.payloads, self.runners, lambda: dispatcher.running)
        self.intakes = {
            name: Intake(repository, transport, name, dispatcher, self.heartbeat.poke)
            for name in handlers
        }
        self._inbox = make_inbox(engine, transit, dispatcher)
        self.cancellations = Cancellations(repository, watcher, lambda: dispatcher.running)
        for name, spec in handlers.items():
            engine.counters.declare(name, "worker", spec.route.min_consumers)

    async def receive(self, channel: str, body: bytes) -> None:
        count = await self._inbox.receive(channel, body)
        if intake := self.intakes.get(channel):
            intake.accepted(count)

    def holds(self, queue: Queue) -> bool:
        """Whether the queue holds the leases of workers like this one."""
        return queue.channel in self.runners and self.runners[queue.channel].holds(queue)

    def reconsider(self) -> None:
        """Has the worker look again at what it may start and offer.

        Call it when a pause has come or gone, or when it has become able or unable to renew leases.
        """
        self.admission.view.poke()
        self.heartbeat.poke()

    async def announce(self) -> None:
        """Declares the ordered channels before the heartbeat says that the worker is ready."""
        engine = self._engine
        for route in list(engine.registry.routes.values()):
            await engine.outbox.ordered.declare(Direct(engine.repository(), ENDLESS), route)
        await self.heartbeat.run()

    async def heed_pauses(self) -> None:
        pauses = self.admission.pauses
        while True:
            await pauses.changed(since=list(pauses.heads))
            self.reconsider()
            give_up = ticks() + 1000 * GRACE
            while len(self._paused()) < len(pauses.heads) and ticks() < give_up:
                await asyncio.sleep(GLANCE)
                self.heartbeat.poke()

    def _has_room_to_linger(self, channel: str) -> bool:
        return not (self.admission.is_paused(channel) or self.admission.slots.memory.line)

    def _paused(self) -> list[str]:
        """The pauses to confirm. A handler that still lingers would be woken by a signal."""
        paused = [queue.channel for queue in self.admission.pauses.heads.copy()]
        return [channel for channel in paused if not self.lingerers.has_any(channel)]

    @property
    def is_ready(self) -> bool:
        """Whether every consumer is consuming, and has said so."""
        return self.heartbeat.reported.keys() == self.runners.keys() and not self._lease_problem()

    def problem(self) -> str | None:
        idle = [name for name, intake in self.intakes.items() if not intake.is_consuming]
        return f"not consuming {', '.join(idle)}" if idle else self._lease_problem()

    def why_stuck(self) -> str | None:
        """Why it cannot work until its code returns or it is restarted. Safe from any thread."""
        return self.watchdog.blockage or "; ".join(self._stuck().values()) or None

    def _stuck(self) -> dict[str, str]:
        """The channels on which it cannot work, each with the cause."""
        if blockage := self.watchdog.blockage:
            return dict.fromkeys(self.runners, blockage)
        hung = Counter(work.channel for work in self.dispatcher.running if work.is_hung)
        return {
            name: f"every slot of {name} is held by work that is past its timeout"
            for name, count in hung.items()
            if count >= self.runners[name].concurrency and not self.admission.free_slots(name)
        }

    def _lease_problem(self) -> str | None:
        return self._engine.leases.problem if self.runners else None

    def _hindrances(self) -> dict[str, str]:
        """What operators are told: where it is stuck or lacks a key, or that it cannot renew."""
        problem = self._lease_problem()
        if problem and ticks() - self._engine.unreachable_at() > _RECONNECT_MS:
            return dict.fromkeys(self.runners, problem) | self._stuck()
        return {name: str(error) for name, error in self.missing_keys().items()} | self._stuck()

    def missing_keys(self) -> dict[str, MissingKey]:
        """The channels on which it has lately handed work back for the lack of a key."""
        since = ticks() - 2 * MISSING_KEY_PAUSE_MS
        lacks = {name: runner.shim.missing_key for name, runner in self.runners.items()}
        return {name: lack[0] for name, lack in lacks.items() if lack and lack[1] > since}

    def _longest_running(self) -> list[Running]:
        """Lists the work that has run for a while, since a claim does not store who made it."""
        found, ticked = [], ticks()
        for work in self.dispatcher.running[:_MOST_REPORTED]:
            if ticked - work.held_at > _BRIEF_MS and (lease := work.lease) and not work.exit:
                record, has_timeout = lease.record, self.runners[work.channel].policy.timeout_ms
                since = getattr(
                    record, "started_at", lease.clock.now() - int(ticked - work.held_at)
                )
                is_waiting = bool(getattr(record, "waits", ()))
                found.append(
                    Running(record.envelope.id, work.channel, since, bool(has_timeout), is_waiting)
                )
        return found

    def _offers(self) -> dict[str, Offer]:
        if not (self._engine.leases.is_checked and self._watcher.has_polled):
            return {}
        return {
            name: Offer(
                runner.route.state.oldest_version,
                runner.route.state.version,
                self.admission.free_slots(name),
                runner.concurrency,
            )
            for name, runner in self.runners.items()
            if name not in self.intakes or self.intakes[name].is_consuming
        }
