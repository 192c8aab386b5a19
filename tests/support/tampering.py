"""Rewrites a record's row behind the library's back."""

import msgspec

from handoff_mq.records.names import new_token
from handoff_mq.records.rows import Change, Put
from tests.support import inside


async def row(mq, handoff, kind):
    rows = await inside.repository(mq).ask(lambda store: store.read([handoff.id]))
    return next(one for one in rows if one.kind == kind)


async def rewrite(mq, handoff, kind, **changes):
    old = await row(mq, handoff, kind)
    new = old._replace(token=new_token(), **changes)
    assert await inside.repository(mq).write(Change([Put(new, old.token)]))
    return new


def fields(body):
    """A record's map, with its encoded envelope under "envelope"."""
    envelope, found = msgspec.msgpack.decode(body)
    return found | {"envelope": envelope}


async def amend(mq, handoff, kind, edit):
    """`edit` changes the record's `fields` in place."""
    edit(found := fields((await row(mq, handoff, kind)).body))
    await rewrite(mq, handoff, kind, body=msgspec.msgpack.encode((found.pop("envelope"), found)))
