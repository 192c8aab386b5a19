"""What every store must do."""

import asyncio

from handoff_mq.records.rows import ABSENT, SAME_BODY, Change, Put, Row
from handoff_mq.settings import Settings
from handoff_mq.store import make_store
from handoff_mq.store.port import Held, Label, Take
from tests.support.waiting import until

LATER = 2**50


def contract(test):
    """Gives the test a function that opens another connection to the store."""

    async def run(store_url, namespace):
        opened = []

        async def connect(name=namespace):
            opened.append(store := make_store(Settings.resolve(store=store_url, namespace=name)))
            await store.open()
            return store

        try:
            await test(await connect(), connect)
        finally:
            for store in opened:
                await store.close()

    return run


def row(id_="a", *, kind="delivery", queue="live/q", due=0, expires=None, token=1, body=b"\0\xff"):
    return Row(id_, kind, queue, due, expires, token, body)


def insert(*rows, **more):
    return Change([Put(one, ABSENT) for one in rows], **more)


@contract
async def test_rows_and_parts_come_back_exactly(store, connect):
    rows = [row(token=2**62, expires=LATER, due=1_790_000_000_123), row(kind="consumer", body=b"")]
    parts = {("a", "empty"): b"", ("a", "bytes"): bytes(range(256)) * 5000}
    assert await store.write([insert(*rows, parts=parts)]) == [True]
    other = await connect()
    assert sorted(await other.read(["a", "a", "missing"])) == sorted(rows)
    assert await other.load([("a", "no"), *parts, ("b", "empty")]) == [None, *parts.values(), None]


@contract
async def test_a_write_needs_the_token_that_it_expects(store, connect):
    assert await store.write([Change([Put(row(), 7)]), insert(row()), insert(row(token=2))]) == [
        False,
        True,
        False,
    ]
    moved = row(queue="live/other", token=3, body=b"new")
    assert await store.write([Change([Put(moved, 2)]), Change([Put(moved, 1)])]) == [False, True]
    assert await store.read(["a"]) == [moved]
    assert (await store.heads("")).due == {"live/other": 0}


@contract
async def test_a_refused_change_leaves_nothing_and_spares_its_batch(store, connect):
    await store.write([insert(row("own"), row("taken"), row("old"), parts={("own", "kept"): b"1"})])
    clashes = Change(
        [Put(row("own", token=2), 1), Put(row("new"), ABSENT), Put(row("taken", token=2), ABSENT)],
        {("new", "state"): b"x"},
        [("own", "kept")],
    )
    stale = Change([Put(row("newer"), ABSENT), Put(row("old", token=2), 9)], erase="old")
    assert await store.write([clashes, insert(row("fine")), stale]) == [False, True, False]
    found = await store.read(["own", "new", "taken", "fine", "newer", "old"])
    assert sorted(found) == [row("fine"), row("old"), row("own"), row("taken")]
    assert await store.load([("new", "state"), ("own", "kept")]) == [None, b"1"]


@contract
async def test_parts_are_replaced_dropped_and_erased(store, connect):
    parts = {("a", "x"): b"1", ("a", "y"): b"2", ("b", "x"): b"3"}
    await store.write([insert(row(expires=1), row(kind="consumer"), row("b"), parts=parts)])
    await store.write([Change([Put(row(expires=1), 1)], {("a", "x"): b"9"}, [("a", "y")])])
    assert await store.load(list(parts)) == [b"9", None, b"3"]
    assert await store.write([Change([Put(row(kind="publisher"), ABSENT)], erase="a")]) == [True]
    assert await store.read(["a", "b"]) == [row("b")]
    assert await store.load(list(parts)) == [None, None, b"3"]
    assert await store.overdue(10) == []
    assert await store.count(["live/q"], due_by=LATER, most=9) == [1]


@contract
async def test_a_claim_takes_the_longest_due_rows_and_leases_them(store, connect):
    rows = [row("c", due=3), row("a", due=1, expires=5), row("b", due=2), row("future", due=LATER)]
    await store.write([insert(*rows, row("x", queue="live/x"))])
    before = await store.now()
    claimed = await store.claim(
        [Take("live/q", "live/run", 2), Take("live/x", "live/y", 5)], 99, 60_000
    )
    assert sorted((r.id, r.queue, r.token, r.expires_at) for r in claimed) == [
        ("a", "live/run", 99, None),
        ("b", "live/run", 99, None),
        ("x", "live/y", 99, None),
    ]
    after = await store.now()
    assert all(before <= r.due_at - 60_000 <= after + 1 for r in claimed)
    assert sorted(await store.read(["a", "b", "x"])) == sorted(claimed)
    assert [r.id for r in await store.claim([Take("live/q", "live/run", 9)], 5, 1)] == ["c"]
    assert await store.claim([Take("live/q", "live/run", 9)], 6, 1) == []
    assert await store.overdue(10) == []


@contract
async def test_competing_claims_never_share_a_row(store, connect):
    await store.write([insert(row(f"{n:03}")) for n in range(200)])

    async def claim_all(token):
        own, taken = await connect(), []
        while rows := await own.claim([Take("live/q", "live/run", 7)], token, 60_000):
            taken += [r.id for r in rows]
        return taken

    shares = await asyncio.gather(*map(claim_all, (1, 2, 3, 4)))
    assert sorted(id_ for share in shares for id_ in share) == [f"{n:03}" for n in range(200)]


@contract
async def test_one_of_competing_writes_wins(store, connect):
    others = [await connect() for _ in range(4)]
    for expect, base in ((ABSENT, 10), (None, 20)):
        expect = expect if expect is not None else (await store.read(["a"]))[0].token
        writes = [
            s.write([Change([Put(row(token=base + n), expect)])]) for n, s in enumerate(others)
        ]
        outcomes = [applied for [applied] in await asyncio.gather(*writes)]
        assert outcomes.count(True) == 1
        assert (await store.read(["a"]))[0].token == base + outcomes.index(True)


@contract
async def test_a_lease_that_ran_out_holds_until_another_claim(store, connect):
    await store.write([insert(row("a", token=5), row("b", token=5))])
    held = [Held("a", "delivery", 5), Held("b", "delivery", 4), Held("gone", "delivery", 5)]
    assert await store.renew(held, 60_000) == [True, False, False]
    assert [r.id for r in await store.claim([Take("live/q", "live/q", 9)], 6, 60_000)] == ["b"]
    assert await store.renew([Held("b", "delivery", 5)], 60_000) == [False]


@contract
async def test_tokens_come_in_the_order_asked_for(store, connect):
    await store.write([insert(row("a", token=2**63 - 1), row("b", token=5))])
    asked = [("b", "delivery"), ("b", "consumer"), ("a", "delivery"), ("gone", "delivery")]
    assert await store.tokens([*asked, asked[0]]) == [5, 0, 2**63 - 1, 0, 5]


@contract
async def test_scans_page_through_ties(store, connect):
    rows = [row(f"{n:02}", due=n // 7) for n in range(30)]
    await store.write([insert(*reversed(rows))])
    seen, after = [], (-1, "")
    while page := await store.scan("live/q", 4, due_by=3, after=after):
        seen += page
        after = page[-1].due_at, page[-1].id
    assert seen == rows[:28]
    assert sorted(await store.newest("live/q", 2)) == rows[28:]
    assert await store.count(["live/none", "live/q"], due_by=1, most=99) == [0, 14]


@contract
async def test_heads_and_overdue_rows(store, connect):
    assert (await store.heads("live"))[1:] == ({}, None)
    rows = [
        row("a", due=5, expires=9),
        row("b", due=3, expires=LATER),
        row("c", queue="live/q2", due=8),
    ]
    await store.write([insert(*rows, row("d", queue="done/q", due=1), row("e", queue="zed/q"))])
    heads = await store.heads("live")
    assert (heads.due, heads.next_expiry) == ({"live/q": 3, "live/q2": 8}, 9)
    assert heads.now <= await store.now()
    assert await store.overdue(10) == [rows[0]]


@contract
async def test_namespaces_are_apart_and_can_be_destroyed(store, connect):
    name = f"other-{id(store)}"
    other = await connect(name)
    assert await store.write([insert(row())]) == await other.write(
        [insert(row(), parts={("a", "p"): b""})]
    )
    await other.destroy()
    assert await store.read(["a"]) == [row()]
    again = await connect(name)
    assert (await again.read(["a"]), await again.load([("a", "p")])) == ([], [None])


@contract
async def test_announcements_arrive_where_the_store_can_listen(store, connect):
    heard, other = [], await connect()
    listening = asyncio.create_task(other.listen(heard.append))

    async def announced():
        await store.announce("hello")
        return heard or listening.done()

    await until(announced)
    if listening.done():
        assert listening.result() is None
        assert type(store).__name__ == "SqliteStore" or store._pool.is_pooled
    else:
        assert heard[0] == "hello"
        listening.cancel()
        await asyncio.wait([listening])


@contract
async def test_a_put_with_no_body_keeps_the_stored_one(store, connect):
    await store.write([insert(row("a"), row("b"), row("c"))])
    moved = [Put(row(id_, queue="live/r", token=2, body=SAME_BODY), 1) for id_ in "abc"]
    assert await store.write([Change(moved[:1])]) == [True]
    assert await store.write([Change(moved[1:], drops=[("b", "nothing")])]) == [True]
    assert sorted(await store.read(["a", "b", "c"])) == [
        row(id_, queue="live/r", token=2) for id_ in "abc"
    ]


@contract
async def test_labels_are_found_by_name_until_they_are_dropped_or_erased(store, connect):
    names = {"a": "label:k:x:1", "b": "label:k:x:2", "c": "label:k:x:2", "d": "label:k:xy:1"}
    parts = dict.fromkeys(names.items(), b"") | {("a", "labelled"): b"1"}
    await store.write([Change([Put(row(id_), ABSENT) for id_ in names], parts)])

    async def found(prefix, before=None, limit=9):
        labels = await store.labelled(prefix, before or Label(prefix + "\x7f", ""), limit)
        assert all(names[id_] == name for name, id_ in labels)
        return "".join(label.id for label in labels)

    assert [await found(p) for p in ("label", "label:k:x:", "label:k:y")] == ["dcba", "cba", ""]
    assert await found("label:k:", Label(names["c"], "c"), 1) == "b"
    await store.write([Change([], drops=[("a", names["a"])]), Change([], erase="c")])
    assert await found("label:") == "db"
