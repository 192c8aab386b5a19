from handoff_mq.testing import Sandbox


async def test_a_failure_stays_an_alert_for_as_long_as_its_backoff(mq):
    (channel := mq.channel("c")).consumer(backoff="1h")(lambda _, ctx: 1 / (ctx.attempt - 1))
    with Sandbox(mq) as sandbox:
        await channel.send(0)
        for wait, is_firing in (("1s", True), ("10m", True), ("2h", False)):
            sandbox.advance(wait)
            await mq.drain()
            alerts = [alert.name for alert in (await mq.admin.status()).alerts]
            assert ("handoff_attempt_failure_rate" in alerts) == is_firing
