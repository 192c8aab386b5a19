import pytest

from integration.servers.process import free_port
from tests.support.docs import ROOT
from tests.support.example import get_a_refund
from tests.support.provider import Provider
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("statuses", "outcome", "keys"), [([503, 500], "delivered", ["k%201"]), ([400], "dead", [])]
)
async def test_the_email_sink(app, statuses, outcome, keys):
    app.write("""
        from workers.mail import Email, email, mq

        handoff = email.send_sync(Email("ada@example.com", "Hello"), key="k 1")
        while handoff.status_sync().delivery == "pending":
            mq.drain_sync()
        note(handoff.status_sync().delivery)
    """)
    with Provider() as provider:
        provider.statuses = statuses
        await app.exit_code(app.python("app.py", PYTHONPATH=str(ROOT), MAIL_URL=provider.url))
    assert (app.notes(), provider.keys) == ([outcome], keys)


@pytest.mark.new_interpreters
async def test_it_runs_in_one_process_with_no_api_key(app):
    process = app.python("-m", "workers", str(port := free_port()), PYTHONPATH=str(ROOT))
    said = await get_a_refund(f"http://127.0.0.1:{port}")
    assert said.startswith("Let me find your order. I will ask for a refund. We are sorry")
    await until(lambda: "email:" in app.output(process))
    assert app.output(process).count("refunded 4000 cents") == 1
