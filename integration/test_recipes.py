import pytest

from tests.support.callers import django_database
from tests.support.docs import python_blocks

pytestmark = [pytest.mark.embedded, pytest.mark.stores("postgres")]


async def test_fastapi(app, store_url):
    (app.folder / "shop.py").write_text(python_blocks("docs/recipes/fastapi.md")[0])
    app.write("""
        from fastapi.testclient import TestClient
        import shop

        with TestClient(shop.app, raise_server_exceptions=False) as client:
            note(client.post("/orders/7").json())
            note(client.post("/orders/7").status_code)
        note(shop.shipping.handoff("7").status_sync().attempts)
    """)
    app.configure(lease="30s")
    assert (
        await app.exit_code(
            app.python("app.py", DATABASE_URL=store_url.replace(":", "+asyncpg:", 1))
        )
        == 0
    )
    assert app.notes() == [1, 500, 1]


async def test_django(app, store_url):
    (app.folder / "onboarding.py").write_text(python_blocks("docs/recipes/django.md")[0])
    (app.folder / "config.py").write_text(
        f"DATABASES = {{'default': {django_database(store_url)!r}}}\n"
        "INSTALLED_APPS = ['django.contrib.auth', 'django.contrib.contenttypes']\n"
        "SECRET_KEY = 'test'\n"
    )
    app.write("""
        import onboarding
        from django.core.management import call_command

        call_command("migrate", verbosity=0)
        note(onboarding.sign_up("first").result_sync(timeout=40))
        note(onboarding.User.objects.get().is_active)
    """)
    await app.worker(name="onboarding", DJANGO_SETTINGS_MODULE="config")
    assert await app.exit_code(app.python("app.py", DJANGO_SETTINGS_MODULE="config")) == 0
    assert app.notes() == ["active", True]
