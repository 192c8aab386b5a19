"""The commands, as real processes."""

import pytest

from handoff_mq import ConfigError, Reject
from tests.support import servers
from tests.support.waiting import result, until

pytestmark = pytest.mark.new_interpreters  # on SQLite; `integration/` takes only the functions


async def test_the_demo_passes_and_removes_its_namespace(app, store_url, broker_url):
    done = await app.command("demo", "--store", store_url, "--broker", broker_url)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "212 validation errors intact" in done.stdout and "All 8 stories held" in done.stdout
    assert servers.names_in(store_url, "demo_") == []


async def test_dead_letters_are_listed_shown_replayed_and_discarded(app, mq):
    channel, is_fixed = mq.channel("c"), False

    @channel.consumer
    def handle(state):
        if not is_fixed:
            raise Reject("no \x1b[31mstock")

    first, second = await channel.send({"n": 1}, key="one"), await channel.send(2, key="two")
    await mq.drain()
    listed = await app.json("dlq", "list", "--reason", "rejected", "--newer-than", "1h")
    assert {(d["id"], d["channel"], d["key"], d["reason"]) for d in listed} == {
        (handoff.id, "c", handoff.key, "rejected") for handoff in (first, second)
    }
    shown = (await app.command("dlq", "show", first.id, "--state")).stdout
    assert r"no \x1b[31mstock" in shown and '"n": 1' in shown
    dry = await app.command("dlq", "replay", "--all", "--dry-run")
    assert "2 would be replayed" in dry.stdout and "2/2" in dry.stderr
    pasted = f'\ufeffid\r\n"{second.id.upper()}",\r\n'.encode()
    assert "1 discarded" in (await app.command("dlq", "discard", "-", stdin=pasted)).stdout
    replayed = await app.json("dlq", "replay", "--all")
    assert replayed == [{"id": first.id, "outcome": "done", "detail": ""}]
    is_fixed = True
    await mq.drain()
    assert await result(first) is None


async def test_a_standalone_relay_serves_a_worker_that_has_none(app, mq):
    app.write("mq.channel('c').consumer(lambda state: state + 1)")
    await app.worker("--no-relay")
    handoff = await mq.channel("c").send(1)
    with pytest.raises(TimeoutError, match="delivery is pending"):
        await handoff.result(timeout=0.3)
    relay = app.start("relay")
    assert await result(handoff) == 2
    await until(lambda: "relay ready" in app.output(relay))
    relay.terminate()
    assert await app.exit_code(relay) == 0


async def test_a_newer_schema_is_refused_by_name(app, make_mq, store_url, namespace):
    await make_mq().admin.migrate()
    if store_url.startswith("redis"):
        servers.redis(store_url, "SET", f"{{{namespace}}}:schema", 99)
    else:
        servers.sql(store_url, f'INSERT INTO "{namespace}_schema" VALUES (99)')
    with pytest.raises(ConfigError, match=f"{namespace}.* has schema version 99"):
        await make_mq().channel("c").send(1)
    done = await app.command("relay")
    assert done.returncode == 1 and "upgrade handoff_mq" in done.stderr
