"""Hypothesis drives the real parts one move at a time on a real store, beside a model."""

import asyncio
import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from handoff_mq import HandoffMQ, KeyConflict, Reject
from handoff_mq.brokers.port import DEAD, Published
from handoff_mq.ordering.sequencer import Sequencer
from handoff_mq.processes.worker import _make_runner
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.wire import decode_message
from handoff_mq.relay.shipper import Shipper
from handoff_mq.remote.copies import Copies
from handoff_mq.remote.exports import Exporter
from handoff_mq.store import looks
from handoff_mq.store.lapsed_leases import Rescuer
from handoff_mq.store.repository import Claim
from handoff_mq.store.watcher import Watcher
from handoff_mq.waits.waking import Waker
from handoff_mq.worker.work import Work
from tests.support import inside, machines
from tests.support.time_machine import TimeMachine

TICK = 3600
KEYS = "abc"
keys, choices = st.sampled_from(KEYS), st.integers(0, 5)
outcomes = st.sampled_from(["return", "raise", "raise", "reject", "wait", "wait"])
SINGLE_MOVES = st.one_of(
    st.tuples(st.just("send"), keys, st.integers(0, 1), st.booleans()),
    st.tuples(st.just("deliver"), choices),
    st.tuples(st.just("dead_letter"), choices),
    st.tuples(st.just("finish"), choices, outcomes),
    st.tuples(st.just("replay"), keys, st.booleans()),
    st.tuples(st.just("discard"), keys),
    st.tuples(st.just("signal"), keys, st.integers(0, 1)),
    st.tuples(st.just("cancel"), keys),
    st.tuples(st.just("advance"), st.integers(1, 3)),
    st.tuples(st.sampled_from(["ship", "claim", "rescue", "prune", "nudge", "sequence"])),
)
ONWARD = [("sequence",), ("ship",), ("deliver", 0), ("claim",)]
# Runs of moves, so that short examples get far into the machines.
RUNS = st.one_of(
    SINGLE_MOVES.map(lambda move: [move]),
    st.tuples(keys, st.booleans()).map(lambda a: [("send", a[0], 0, a[1]), *ONWARD]),
    outcomes.map(lambda outcome: [("finish", 0, outcome), *ONWARD]),
    keys.map(lambda key: [("cancel", key), ("finish", 0, "return"), *ONWARD]),
    keys.map(lambda key: [("send", key, 0, False), *ONWARD, ("finish", 0, "reject")]),
    st.just([("advance", 2), ("rescue",), ("claim",)]),
    st.just([("claim",), ("finish", 0, "wait"), ("nudge",)]),
    keys.map(lambda key: [("signal", key, 2), ("claim",), ("finish", 0, "wait")]),
)


class Run:
    def __init__(self, mq, clock, name, seen, is_ordered):
        self.seen = seen
        self.mq, self.clock, self.model, self.engine = (
            mq,
            clock,
            machines.Model(is_ordered),
            mq._engine,
        )
        self.channel = mq.channel(name, order_by=(lambda state: "one key") if is_ordered else None)
        self.onward = mq.channel(f"{name}.onward")
        self.channel.consumer(max_attempts=machines.MAX_ATTEMPTS, backoff=0)(self.handle)
        self.runner = _make_runner(self.engine, self.engine.registry.consumers[name], None)
        self.repository, self.messages, self.claims, self.published = (
            inside.repository(mq),
            [],
            [],
            [],
        )

    async def handle(self, state, ctx):
        ctx.send_on_complete(self.onward, state)
        if self.outcome == "wait":
            try:
                return await ctx.wait("go", timeout=machines.TIMEOUT * TICK)
            except TimeoutError:
                return "timeout"
        if self.outcome != "return":
            raise Reject if self.outcome == "reject" else ValueError

    async def publish(self, batch):
        self.published = [e for m in batch for e in decode_message(m.body, Envelope.from_wire)[0]]
        return [Published.CONFIRMED] * len(batch)

    async def queues(self, kind, *statuses, channel=None):
        heads, channel = (await self.repository.survey("live")).heads, channel or self.channel.name
        free = [q for q in heads if not q.place]
        return [q for q in free if (q.kind, q.channel) == (kind, channel) and q.status in statuses]

    async def sequence(self):
        heads = (await self.repository.survey("live")).heads
        ours = [q for q in heads if q.channel in ("", self.channel.name)]
        duty = Sequencer(self.repository, has_transit=False).duty
        assert not await duty.do([queue for queue in ours if duty.wants(queue, False)])
        self.model.sequence()
        self.seen.update(["a follower"] * (len(self.model.line) > 1))

    async def send(self, key, state, has_ttl):
        await asyncio.sleep(0.002)  # a key that is used again is told apart by its time
        try:
            await self.channel.send(state, key=key, ttl=machines.TTL * TICK if has_ttl else None)
        except KeyConflict:
            assert not self.model.send(key, state, has_ttl)
        else:
            assert self.model.send(key, state, has_ttl)

    async def ship(self):
        self.published, expected = [], self.model.ship()
        if queues := await self.queues("delivery", "pending"):
            repository, engine = self.repository, self.engine
            copies, watcher = Copies(repository, engine.payloads, None), Watcher(repository)
            exporter = Exporter(repository, engine.settings, None, copies, None)
            shipper = Shipper(repository, engine.settings, watcher, self, exporter, engine.tracer)
            await shipper._ship(queues)
            await shipper.confirms.record()
        assert sorted(envelope.key for envelope in self.published) == sorted(expected)
        self.messages[:0] = sorted((e.key, e, expected[e.key]) for e in self.published)

    async def deliver(self, choice):
        for key, envelope, meaning in self.messages[choice:][:1]:  # it stays, to come again
            await inside.deliver(self.mq, envelope)
            self.model.deliver(key, *meaning)

    async def dead_letter(self, choice):
        for key, envelope, meaning in self.messages[choice:][:1]:
            await inside.deliver(self.mq, envelope, to=DEAD)
            self.model.dead_letter(key, *meaning)
            await self._move_clock(1000)  # past the pause before it is published again

    async def claim(self):
        owner, claimed = object(), []
        for queue in await self.queues("consumer", "waiting", "suspended"):
            take = Claim(queue, queue.at("running"), 9)
            claimed += await self.repository.claim([take], machines.LEASE * TICK * 1000)
        assert {record.envelope.key for record in claimed} == self.model.claim(owner)
        self.claims[:0] = [(r, owner) for r in sorted(claimed, key=lambda r: r.envelope.key)]

    async def finish(self, choice, outcome):
        if self.claims:
            (record, owner), self.outcome = self.claims.pop(choice % len(self.claims)), outcome
            work = Work(self.runner.name, asyncio.get_running_loop())
            call = self.runner.begin(record, work, self.engine.clock.now())
            work.start(lambda: call.run(None), call.revoke)
            await work.task
            await call.record(work.exit)
            call.release()
            key = record.envelope.key
            if (value := self.model.finish(key, owner, outcome)) is not None:
                assert await self.channel.handoff(key).result(timeout=0) == value

    async def signal(self, key, value):
        has_won = await self.channel.handoff(key).signal("go", value, early=True)
        assert has_won == self.model.signal(key, value)

    async def cancel(self, key):
        assert await self.channel.handoff(key).cancel(early=True) == self.model.cancel(key)

    async def nudge(self):
        """It must wake nothing, as no wait has ended that a signal has not seen to already."""
        await Waker(self.repository, self.engine.payloads, 1).duty.do([])

    async def rescue(self):
        for queue in await self.queues("consumer", "running"):
            await Rescuer(self.engine.leases, None)._rescue([Claim(queue, queue, 9)])
        self.model.rescue()

    async def _move_clock(self, ms):
        await self.clock.advance(ms, [self.channel.handoff(key).id for key in KEYS])

    async def advance(self, ticks):
        await self._move_clock(ticks * TICK * 1000)
        self.model.now += ticks

    async def replay(self, key, extends):
        await self.sequence()  # a replay and a send that join together may do so in either order
        extend = machines.TTL * TICK if extends else None
        repair = await self.mq.admin.replay(self.channel.handoff(key).id, extend=extend)
        assert (repair.outcome == "done") == self.model.replay(key, extends)
        await self.sequence()

    async def discard(self, key):
        repair = await self.mq.admin.discard(self.channel.handoff(key).id)
        assert (repair.outcome == "done") == self.model.discard(key)

    async def prune(self):
        await self.sequence()
        await self._move_clock(10)
        await self.mq.admin.prune(older_than=0)
        self.model.prune()

    async def play(self, moves):
        for name, *arguments in moves:
            await getattr(self, name)(*arguments)
            await self._move_clock(5)  # our reading of the store's clock is good to about 1 ms
            self.model.expire()
            for key in KEYS:
                real, ideal = await self.channel.handoff(key).status(), self.model.handoffs.get(key)
                self.seen.add(real.execution)
                for field in ("delivery", "execution", "reason"):
                    assert getattr(real, field) == getattr(ideal, field, None), (name, key, field)
            under_way = [h for h in self.model.line if not (h.is_held or h.has_ended)]
            assert len(under_way) <= 1
        names = [q.name for q in await self.queues("delivery", "pending", channel=self.onward.name)]
        sends = await self.repository.ask(lambda s: s.count(names, due_by=2**50, most=999))
        assert sum(sends) == self.model.completions


@pytest.mark.parametrize("is_ordered", [False, True])
def test_the_machines_agree_with_their_model(store_url, namespace, is_ordered, monkeypatch):
    monkeypatch.setattr(looks, "TRUSTED_MS", 0)  # the time machine would move that wait along
    mq = HandoffMQ(store_url, namespace=namespace, lease=machines.LEASE * TICK)
    clock, numbers = TimeMachine(mq), itertools.count()
    seen = set()

    async def play(moves):
        await mq.admin.migrate()
        await Run(mq, clock, f"c{next(numbers)}", seen, is_ordered).play(moves)

    @settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    @given(st.lists(RUNS, min_size=8, max_size=25))
    def agree(runs):
        runner.run(play(itertools.chain(*runs)))

    with asyncio.Runner() as runner:
        agree()
        runner.run(mq.close())
    assert {"suspended", "cancelled", "completed", "dead"} <= seen
    assert ("a follower" in seen) == is_ordered
