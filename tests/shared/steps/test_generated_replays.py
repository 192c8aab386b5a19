"""Generated handlers, replayed after every record, against the same ones run straight through."""

import pytest

from handoff_mq.steps import replay, undoing
from handoff_mq.steps.mismatches import Mismatches
from tests.support.generated import staging

SIZE = 25


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(SIZE, 1000, SIZE))]
)
async def test_each_ends_as_it_would_straight_through_or_stops_first(mq, store_url, first):
    faults, tally = await staging.run(mq, range(first, first + SIZE), store_url)
    print(dict(tally))
    assert faults == {}
    assert tally["deterministic", "completed"] and tally["changing", "step_mismatch"]


async def nothing(*_, **__):
    pass


SABOTAGES = {
    "a record answers any call": (Mismatches, "require_same", lambda *_: None, [96, 132]),
    "records come in any order": (replay.Replay, "take", nothing, [6, 36, 57, 108, 126]),
    "a rename goes unnoticed": (Mismatches, "require_reached", nothing, [45]),
    "nothing is undone": (undoing, "_undo", nothing, [39, 81]),
}


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("name", SABOTAGES)
async def test_the_oracle_notices(mq, monkeypatch, name):
    *sabotage, seeds = SABOTAGES[name]
    monkeypatch.setattr(*sabotage)
    faults, _ = await staging.run(mq, seeds)
    assert faults
