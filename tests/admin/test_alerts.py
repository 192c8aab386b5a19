import asyncio
import re

import pytest

from handoff_mq import SerializationError, StoreUnavailable
from handoff_mq.admin.alerts import RULES
from handoff_mq.records.status import Reason
from handoff_mq.store import counters, notes
from handoff_mq.store.repository import Repository
from handoff_mq.testing import Sandbox
from tests.support.docs import ROOT
from tests.support.trouble import every_alert
from tests.support.waiting import until


async def test_every_alert_fires_is_paged_and_counts_clear_again(make_mq):
    mq, paged = make_mq(max_state_bytes=10_000, lease="10m"), set()
    mq.on_alert(lambda alert: paged.add((alert.name, alert.channel)))
    expected = {(rule.name, rule.name) for rule in RULES}
    with Sandbox(mq, alerts=True) as sandbox:
        async with every_alert(mq, sandbox):
            firing = {(alert.name, alert.channel) for alert in (await mq.admin.status()).alerts}
        assert not expected - firing and not expected - paged
        await mq.admin.status()
        sandbox.advance("6m")
        assert not [
            a for a in (await mq.admin.status()).alerts if a.name.endswith(("count", "rate"))
        ]


async def test_healthy_traffic_fires_nothing(mq):
    (channel := mq.channel("c", ttl="1h", min_consumers=1)).consumer(lambda state: None)
    async with mq.running():
        for number in range(20):
            await (await channel.send(number)).result(timeout=30)
        found = await mq.admin.status()
    assert (found.alerts, found.channels[0].executions) == ([], {"completed": 20})
    assert sum(point.sent_per_second for point in found.history) * 30 == 20


def test_the_operations_page_has_a_response_for_each_alert_and_reason():
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/operations.md").read_text(), flags=re.M)
    assert rows == [rule.name for rule in RULES] + list(Reason)


async def test_a_wait_within_the_ttl_is_no_alert(mq):
    (channel := mq.channel("c", ttl="90s")).consumer(lambda state: None)
    with Sandbox(mq) as sandbox:
        await channel.send(0, ttl=0)
        for _ in range(5):
            await channel.send(0)
            sandbox.advance(61)
            await sandbox.drain()
        assert "latency" not in str((await mq.admin.status()).alerts)


async def test_counting_resumes_after_an_outage_that_outlasted_it(make_mq, monkeypatch):
    async def unavailable(*_):
        failures.append(1)
        raise StoreUnavailable

    mq, failures = make_mq(), []
    channel = mq.channel("c")
    with monkeypatch.context() as outage:
        outage.setattr(counters, "_TRIES", 1)
        outage.setattr(Repository, "now", unavailable)
        with pytest.raises(SerializationError):
            await channel.send(object())
        await until(lambda: failures and mq._engine.counters._writing.done())
    await channel.send(0)

    async def is_seen_elsewhere():
        return "serialization_error_rate" in str((await elsewhere.admin.status()).alerts)

    elsewhere = make_mq()
    await until(is_seen_elsewhere)


@pytest.mark.parametrize("later_refusals", [0, 1])
async def test_status_has_its_own_counts_while_a_slow_write_is_under_way(
    mq, monkeypatch, later_refusals
):
    post, began, ended = notes.post, [], []

    async def slow_at_first(*arguments):
        began.append(1)
        await asyncio.sleep(0.2 if len(began) == 1 else 0)
        await post(*arguments)
        ended.append(1)

    async def refuse():
        with pytest.raises(SerializationError):
            await channel.send(object())

    async def counted():
        return [one.signals["serialization_error_count"] for one in (await status()).channels]

    channel, status = mq.channel("c"), mq.admin.status
    await status()
    monkeypatch.setattr(notes, "post", slow_at_first)
    await refuse()
    await until(lambda: began)
    for _ in range(later_refusals):
        await refuse()
    assert await counted() == [1 + later_refusals]
    await until(lambda: len(ended) == len(began))
    assert await counted() == [1 + later_refusals]
