"""A notice for a handoff that expires in RabbitMQ, while only a bare relay runs."""

from tests.support.waiting import until


async def test_a_bare_relay_leaves_a_notice_for_the_next_worker(app, mq):
    app.write("""
        pager = mq.sink("pager")(lambda notice: note([notice["key"], notice["reason"]]))
        mq.channel("c").consumer(on_dead=pager)(lambda state: None)
        mq.drain_sync()
    """)
    app.configure(lease="60s")
    assert await app.exit_code(app.python("app.py")) == 0
    app.start("relay")
    await mq.channel("c").send(0, key="late", ttl="2s")
    await until(mq.admin.dead_letters)
    assert not app.notes()
    assert await app.exit_code(app.python("app.py")) == 0
    assert app.notes() == [["late", "expired"]]
