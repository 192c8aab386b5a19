"""What the tests of the releases have in common."""

import pytest

from tests.released import dumps
from tests.released.releases import RELEASES
from tests.released.shop import Book
from tests.support.waiting import failure, result


def _each(releases):
    return pytest.mark.parametrize("release", releases, ids=lambda release: release.name)


each_release = _each(RELEASES)
each_release_with_waits = _each([release for release in RELEASES if release.name != "adcd474"])
"""The first release cannot run the agency, so it has no samples of that."""


def open_sample(release, scene, store_url, namespace, folder):
    """Loads the store, and the book of what was paid for before the dump."""
    sample = release.scenes(dumps.kind_of(store_url))[scene]
    dumps.load(store_url, sample["store"], namespace)
    for key, what in sample["book"]:
        Book(folder).write(key, what)
    return sample


async def finish(shop, scenario):
    """Sees a half-way scenario to its end while a worker runs, with the replay that it may need."""
    handoff = shop.handoff(scenario.name)
    if scenario.dies_as:
        assert (await failure(handoff)).reason == scenario.dies_as
        repair = await shop.mq.admin.replay(handoff.id, rerun_steps=scenario.rerun_steps)
        assert repair.outcome == "done", repair
    assert await result(handoff) == scenario.bill


async def assert_undamaged(mq, keys):
    """A record that cannot be read is replaced by one that has a reason and has lost its key."""
    assert await mq.admin.dead_letters() == []
    for key in keys:
        found = await mq.admin.find(key)
        assert found, key
        for summary in found:
            for relative in await mq.admin.chain(summary.id):
                assert relative.key and (relative.reason is None or relative.status == "discarded")
