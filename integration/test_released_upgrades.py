"""A release and today's code meet in RabbitMQ, as separate services with stores of their own."""

import pytest

from tests.released.checks import each_release
from tests.released.shop import SIGNING_KEY, WORKER, Book
from tests.support.apps import App

SEND = """
    from tests.released.shop import Bill, Shop, order

    async def main():
        shop = Shop(mq, ".", serves=())
        async with mq.running():
            chunked = await shop.send("orders", "chunked", ttl="1h", headers={"tenant": "acme"})
            bill = await chunked.result(timeout=45)
            note(bill == Bill("chunked", ["quote", "acme"], order("chunked").notes))
            dead = await shop.send("orders", "dead")
            try:
                await dead.result(timeout=45)
            except HandoffFailed as refusal:
                note([refusal.reason, "out of stock" in refusal.detail])
            await mq.admin.replay(dead.id)
            while ((now := await dead.status()).execution, now.attempts) != ("dead", 2):
                await asyncio.sleep(0.05)
        note([letter.key for letter in await mq.admin.dead_letters()])
        await mq.close()

    asyncio.run(main())
"""


@each_release
@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("older", ["sender", "receiver"])
async def test_services_upgrade_one_at_a_time(release, older, app, tmp_path):
    """Only one release's code ever opens each store."""
    app.configure(transit=f"file://{tmp_path}/transit", signing_keys=SIGNING_KEY)
    (folder := tmp_path / "older").mkdir()
    with App(folder) as old:
        old.environment = app.environment | {"PYTHONPATH": release.unpack(folder)}
        sender, receiver = (old, app) if older == "sender" else (app, old)
        for name, side, source in (("sender", sender, SEND), ("receiver", receiver, WORKER)):
            side.configure(service=name, store=f"sqlite:///{tmp_path}/{name}.db", lease="5s")
            side.write(source)
        await receiver.worker(SHOP_TROUBLED="1")
        assert await sender.exit_code(sender.python("app.py")) == 0
        assert sender.notes() == [True, ["rejected", True], ["dead"]]
        assert [letter["key"] for letter in await receiver.json("dlq", "list")] == ["dead"]
    paid = [
        (key, what, code == release.name) for key, what, code in Book(receiver.folder).entries()
    ]
    assert paid == [(key, "quote", older == "receiver") for key in ("chunked", "dead")]
