"""Moves the clock of any real store, by moving its rows the other way."""

from handoff_mq.records.rows import Change, Put
from handoff_mq.store import make_store


def _moved(row, ms):
    return row._replace(due_at=row.due_at + ms, expires_at=row.expires_at and row.expires_at + ms)


class TimeMachine:
    def __init__(self, mq):
        self._engine, self.shift = mq._engine, 0
        mq._engine._make_store = lambda settings: _Shifted(make_store(settings), self)

    async def advance(self, ms, ids):
        store = self._engine.repository().store.real
        rows = await store.read(ids)
        await store.write([Change([Put(_moved(row, -ms), row.token)]) for row in rows])
        self.shift += ms
        self._engine.clock.shift(ms)


class _Shifted:
    def __init__(self, real, machine):
        self.real, self._machine = real, machine

    def __getattr__(self, name):
        return getattr(self.real, name)

    async def _rows(self, found):
        return [_moved(row, self._machine.shift) for row in await found]

    async def now(self):
        return await self.real.now() + self._machine.shift

    def write(self, changes):
        def stored(puts):
            return [Put(_moved(row, -self._machine.shift), expect) for row, expect in puts]

        return self.real.write([change._replace(puts=stored(change.puts)) for change in changes])

    def claim(self, *arguments):
        return self._rows(self.real.claim(*arguments))

    def read(self, ids):
        return self._rows(self.real.read(ids))

    def newest(self, queue, limit):
        return self._rows(self.real.newest(queue, limit))

    def overdue(self, limit):
        return self._rows(self.real.overdue(limit))

    def scan(self, queue, limit, *, due_by, after):
        after = after[0] - self._machine.shift, after[1]
        return self._rows(
            self.real.scan(queue, limit, due_by=due_by - self._machine.shift, after=after)
        )

    async def heads(self, prefix):
        now, due, expiry = heads = await self.real.heads(prefix)
        due = {name: at + self._machine.shift for name, at in due.items()}
        return heads._make(
            (now + self._machine.shift, due, expiry and expiry + self._machine.shift)
        )
