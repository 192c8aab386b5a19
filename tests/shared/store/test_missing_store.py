"""A command that inspects or steers creates no store."""

from tests.support.servers import names_in

AN_ID = "0" * 32


async def test_no_command_that_inspects_or_steers_creates_one(app, store_url, namespace):
    for command in (
        *("status --check", "list", "show c key", "unknown", "dlq list", "dlq replay --all"),
        *("dlq discard --all", "pause c", "resume c", "cancel c key", "signal c key name"),
        *("prune", "erase Ada", f"resolve {AN_ID} --delivered", "console"),
    ):
        done = await app.command(*command.split())
        assert done.returncode == 1 and "there is no store at" in done.stderr, command
        assert store_url.rpartition("@")[2].removeprefix("sqlite:///") in done.stderr
        assert namespace in done.stderr and "secret" not in done.stderr
    assert not list(app.folder.glob("*.db*"))
    assert not names_in(store_url, namespace)


async def test_a_mistyped_namespace_is_not_created(app, store_url, namespace):
    assert (await app.command("migrate")).returncode == 0
    assert (await app.command("pause", "c")).returncode == 0
    done = await app.command("pause", "c", "--namespace", f"{namespace}x")
    assert done.returncode == 1 and f"namespace '{namespace}x'" in done.stderr
    assert not names_in(store_url, f"{namespace}x")
