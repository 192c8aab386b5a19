"""Django's connections recover once the database has dropped them."""

import pytest

from tests.support.callers import django_database

pytestmark = [pytest.mark.embedded, pytest.mark.stores("postgres")]


@pytest.mark.parametrize("max_age", [0, None])
async def test_the_attempt_after_a_dropped_connection_has_a_new_one(app, store_url, max_age):
    database = django_database(store_url) | {"CONN_MAX_AGE": max_age}
    (app.folder / "config.py").write_text(f"DATABASES = {{'default': {database!r}}}\n")
    app.write("""
        import django
        from asgiref.sync import sync_to_async
        from django.db import Error, connection
        from handoff_mq import HandoffMQ

        django.setup()
        mq = HandoffMQ()

        def query(drops):
            with connection.cursor() as cursor:
                if drops:
                    cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")
                cursor.execute("SELECT 1")
                return cursor.fetchone()[0]

        def def_handler(_, ctx):
            return query(ctx.attempt == 1)

        async def async_handler(_, ctx):
            return await sync_to_async(query)(ctx.attempt == 1)

        async def def_step(_, ctx):
            return await ctx.step("query", lambda: query(ctx.attempt == 1))

        async def async_step(_, ctx):
            drops = iter([True, False])
            ask = lambda: sync_to_async(query)(next(drops))
            return await ctx.step("query", ask, max_attempts=2)

        async def caught(_, ctx):
            try:
                await sync_to_async(query)(True)
            except Error:
                return 1

        for name, handler in enumerate(
            [def_handler, async_handler, def_step, async_step, caught, async_step]
        ):
            channel = mq.channel(f"c{name}")
            channel.consumer(backoff=0)(handler)
            handoff = channel.send_sync(0)
            mq.drain_sync()
            note([handoff.result_sync(timeout=0), handoff.status_sync().attempts])
    """)
    process = app.python("app.py", DJANGO_SETTINGS_MODULE="config")
    assert await app.exit_code(process) == 0, app.output(process)
    assert app.notes() == [[1, 2], [1, 2], [1, 2], [1, 1], [1, 1], [1, 1]]
