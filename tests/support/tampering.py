"""Rewrites a record's row behind the library's back."""

from io import BytesIO

import cbor2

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


def maps(body):
    """A record's first map and its trailer."""
    stream = BytesIO(body)
    first, rest = cbor2.load(stream), stream.read()
    return first, cbor2.loads(rest) if rest else {}


async def amend(mq, handoff, kind, edit):
    """`edit` changes the record's first map and its trailer in place."""
    first, trailer = maps((await row(mq, handoff, kind)).body)
    edit(first, trailer)
    body = cbor2.dumps(first) + (cbor2.dumps(trailer) if trailer else b"")
    await rewrite(mq, handoff, kind, body=body)
