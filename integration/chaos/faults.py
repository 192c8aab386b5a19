"""The faults, and their seeded schedule. Faults on different things overlap."""

import asyncio
import signal
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

import aio_pika

from integration.chaos import books
from integration.chaos.rig import LEASE, NEVER_KILLED
from tests.support import servers

_SHARES_BEHIND = 3
"""How far the work may lag, so that one outage does not keep the next fault from striking."""


class Faults:
    def __init__(self, rig, random):
        self.done = Counter()
        self._rig, self._random, self._turns = rig, random, defaultdict(asyncio.Lock)

    def _menu(self):
        """Each kind of fault, as often as it should come up, with what it may hit."""
        rig = self._rig
        names = sorted(rig.processes)
        if rig.shape == "cluster":
            return [(self.kill_queue_leader, [rig.brokers[0]])]
        menu = [
            *[(self.kill_process, [name for name in names if name not in NEVER_KILLED])] * 4,
            (self.freeze_process, names),
            (self.freeze_process, [name for name in names if "worker" in name]),
            (self.kill_store, rig.stores),
            (self.kill_broker, rig.brokers),
            (self.delete_queue, rig.brokers),
            (self.raise_memory_alarm, rig.brokers),
            *[(self.cut_connections, rig.proxies), (self.lose_replies, rig.proxies)] * 2,
            (self.stall_connections, rig.proxies),
            (self.hold_write_lock, [] if rig.stores else rig.store_urls),
            *[(self.wipe_transit, [rig.transit] if rig.transit else [])] * 2,
        ]
        return [(fault, targets) for fault, targets in menu if targets]

    async def run(self, count, seconds, chains):
        """Goes through the shuffled menu again and again, so that no kind is left out.

        Each fault waits for its share of the work, so that they last as long as it does. It
        strikes just after the next share is let through, or it would find the workers idle.
        """
        menu, planned = self._menu(), []
        while len(planned) < count:
            planned += self._random.sample(menu, len(menu))
        if self._rig.has_cases and self._rig.stores:
            for number in range(count // 2 % 100, count, 100):
                planned[number] = self.fail_over, self._rig.stores
        async with asyncio.TaskGroup() as group:
            for number, (fault, targets) in enumerate(planned[:count]):
                await asyncio.sleep(seconds / count * self._random.uniform(0.5, 1.5))
                await self._wait_for_chains(chains * (number - _SHARES_BEHIND) / count)
                self._rig.let_through(chains * (number + 1.5) / count)
                await asyncio.sleep(self._random.uniform(0.1, 0.4))
                target, length = self._random.choice(targets), self._random.uniform(0.3, 1)
                group.create_task(self._strike(fault, target, length))

    async def _wait_for_chains(self, count):
        for _ in range(200):
            if self._rig.finished_chains() >= 0.97 * count:  # the others expire on their way
                return
            await asyncio.sleep(0.1)

    async def _strike(self, fault, target, length):
        async with self._turns[target]:
            await fault(target, length)
        self.done[fault.__name__] += 1

    async def kill_process(self, name, length):
        if self._rig.processes[name].poll() in (None, 0):
            self._rig.kill(name)
            self._rig.start(name)

    async def freeze_process(self, name, length):
        self._rig.processes[name].send_signal(signal.SIGSTOP)
        await asyncio.sleep(LEASE * (0.9 + length / 2))
        self._rig.processes[name].send_signal(signal.SIGCONT)

    async def kill_store(self, server, length):
        await asyncio.to_thread(server.kill)
        await asyncio.sleep(length)
        await asyncio.to_thread(server.start)

    async def fail_over(self, primary, length):
        await asyncio.to_thread(primary.fail_over)
        self._rig.addresses[primary].move_to(primary.server)

    async def kill_broker(self, server, length):
        await self.kill_store(server, length)

    async def kill_queue_leader(self, asked, length):
        listing = await asyncio.to_thread(asked.control, "list_queues", "name", "leader")
        leader = dict(map(str.split, listing.splitlines()))["handoff_mq.channel.act"]
        await self.kill_store(next(n for n in self._rig.brokers if n.node == leader), 8)

    async def delete_queue(self, broker, length):
        async with await aio_pika.connect(broker.url) as connection:
            channels = [*books.AGENTS, *["chat", "part"] * self._rig.has_cases]
            name = f"handoff_mq.channel.{channels[int(length * 1000) % len(channels)]}"
            await (await connection.channel()).queue_delete(name, timeout=60)

    async def raise_memory_alarm(self, broker, length):
        await asyncio.to_thread(broker.control, "set_vm_memory_high_watermark", "0")
        await asyncio.sleep(3 * length)
        await asyncio.to_thread(broker.control, "set_vm_memory_high_watermark", "0.6")

    async def cut_connections(self, proxy, length):
        proxy.cut()

    async def stall_connections(self, proxy, length):
        proxy.flowing.clear()
        await asyncio.sleep(1.4 * LEASE * length)
        proxy.flowing.set()

    async def lose_replies(self, proxy, length):
        proxy.loses_replies = True
        await asyncio.sleep(length / 2)
        proxy.loses_replies = False

    async def hold_write_lock(self, url, length):
        path = url.removeprefix("sqlite:///")
        with closing(sqlite3.connect(path, timeout=60, check_same_thread=False)) as connection:
            await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
            await asyncio.sleep(1.4 * LEASE * length)

    async def wipe_transit(self, server, length):
        if length < 0.65:
            await asyncio.to_thread(servers.redis, server.url, "FLUSHALL")
        else:
            await self.kill_store(server, length)
