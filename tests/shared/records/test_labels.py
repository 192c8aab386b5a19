"""A handoff can be found by its key, tenant, subject and root, until it is erased or pruned."""

from handoff_mq.records import labels, subjects
from tests.support import inside, raw


async def found(mq, prefix):
    return [label.id for label in await inside.repository(mq).labelled(prefix, 100)]


async def test_a_handoff_with_nothing_to_be_found_by_has_no_label(mq):
    await mq.channel("c").send(1)
    assert await raw.parts(mq, "label:") == {}


async def test_each_label_finds_its_handoffs_newest_first(mq):
    first, second, third = (mq.channel(name) for name in ("first", "second", "third"))
    first.consumer(lambda state, ctx: ctx.send_on_complete(second, state))
    second.consumer(lambda state, ctx: ctx.send_on_complete(third, state))
    third.consumer(lambda state: None)
    root = await first.send(1, key="refund: ü/1", tenant="acme", subject="ann")
    other = await third.send(1, key="refund " + "é" * 500, tenant="acme:eu")
    await mq.drain()
    _, child, grandchild = (one.id for one in await mq.admin.chain(root.id))

    assert await found(mq, labels.starting("key", "refund")) == [root.id, other.id]
    assert await found(mq, labels.equal_to("key", "refund: ü/1")) == [root.id]
    assert await found(mq, labels.equal_to("root", root.id)) == [grandchild, child]
    for field, value in ("tenant", "acme"), ("subject", subjects.hash_of("ann")):
        assert await found(mq, labels.equal_to(field, value)) == [grandchild, child, root.id]

    await mq.admin.erase("ann")
    assert await found(mq, "label:") == [other.id] * 2
    await mq.admin.prune(older_than=0)
    assert await found(mq, "label:") == []
