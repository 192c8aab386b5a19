"""Real processes of a release and of today's code, which share a store and one application."""

from contextlib import contextmanager

from handoff_mq.model.names import new_id
from handoff_mq.storage import notes, presence
from handoff_mq.storage.notes import Note
from tests.released.shop import WORKER
from tests.support import inside
from tests.support.apps import App
from tests.support.waiting import failure, until

DIRECTIONS = [("old", "new"), ("new", "old")]


@contextmanager
def old_and_new(release, app, **settings):
    """Gives `app` as "new", and as "old" a twin of it whose processes run the released code."""
    app.configure(lease="2s", **settings)
    app.environment["SHOP_BOOK"] = str(app.folder)
    (folder := app.folder / "old").mkdir()
    with App(folder) as old:
        old.environment = app.environment | {"PYTHONPATH": release.unpack(folder)}
        for each in (old, app):
            each.write(WORKER)
        yield {"old": old, "new": app}


def payers(release, book, key, what):
    """Which code, "old" or "new", made each such entry in the book."""
    entries = [
        code for its_key, its_what, code in book.entries() if (its_key, its_what) == (key, what)
    ]
    return ["old" if code == release.name else "new" for code in entries]


async def take_half_way(app, shop, scenarios, *flags):
    """A worker of `app` begins each scenario and rejects the order "dead". Then it is killed."""
    # Some worker of the release is up all through an upgrade, so no chunks are shared.
    old = presence.Worker(new_id(), "elsewhere", 1, {}, abilities=0)
    await notes.post(
        inside.repository(shop.mq), Note(presence.WORKERS, old.id, old.to_map(), 600_000)
    )
    # It leaves invoices alone: paying one is no step, so a kill just then would repeat that.
    serves = " ".join([*(scenario.name for scenario in scenarios), "orders", "emails"])
    worker = await app.worker(*flags, SHOP_TROUBLED="1", SHOP_SERVES=serves)
    for scenario in scenarios:
        await shop.send(scenario.name)
    await failure(await shop.send("orders", "dead"))
    await until(lambda: all(shop.book.stalls()[scenario.name] for scenario in scenarios))
    worker.kill()
    worker.wait()
