import pytest

from tests.support.docs import ROOT
from tests.support.provider import Provider


@pytest.mark.parametrize(
    ("statuses", "outcome", "keys"), [([503, 500], "delivered", ["k%201"]), ([400], "dead", [])]
)
async def test_the_example_webhook(app, statuses, outcome, keys):
    app.write("""
        from workers.webhook import mq, order_placed

        handoff = order_placed.send_sync({"order": "1"}, key="k 1")
        while handoff.status_sync().delivery == "pending":
            mq.drain_sync()
        note(handoff.status_sync().delivery)
    """)
    with Provider() as provider:
        provider.statuses = statuses
        await app.exit_code(app.python("app.py", PYTHONPATH=str(ROOT), WEBHOOK_URL=provider.url))
    assert (app.notes(), provider.keys) == ([outcome], keys)
