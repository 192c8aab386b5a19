"""Whoever answers a wait is told what the worker will make of the answer."""

import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    StringConstraints,
)
from typing_extensions import TypedDict

from handoff_mq import ConfigError, SchemaError
from tests.shared.console.test_console_truth import visit, waiting_for
from tests.support.waiting import result

HALF = "fine \ud83d"


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Note:
    text: str


class Dated(BaseModel, strict=True):
    text: str
    day: date


def tomorrow(value):
    return "2030-01-02" if value == "tomorrow" else value


@pytest.mark.parametrize(
    ("hint", "misfit", "fit"),
    [
        (Literal["red", "blue"], Colour.RED, "red"),
        (Literal[1, None], Decimal(1), None),
        (Literal[Colour.RED], Colour.BLUE, Colour.RED),
        (list[Literal["a"]] | None, ("a",), ["a"]),
        (PositiveInt, Decimal(3), 3),
        (Annotated[tuple[int, ...], Field(min_length=1)], ("a",), (1,)),
        (Annotated[date, "due"], "soon", "2030-01-02"),
        (Annotated[date, BeforeValidator(tomorrow)], 5, "tomorrow"),
        (Annotated[Decimal, Field(gt=0, le=Decimal("9.5"))], Decimal("9.51"), Decimal("9.5")),
        (Annotated[Decimal, Field(multiple_of=Decimal("0.01"))], Decimal("0.071"), Decimal("0.07")),
        (Annotated[tuple[int, ...], Field(min_length=2)] | None, (1,), (1, 2)),
        (list[Annotated[date, Field(ge=date(2030, 1, 2))]], [date(2030, 1, 1)], [date(2030, 1, 2)]),
    ],
)
async def test_a_misfit_for_a_literal_or_annotated_wait_raises(mq, hint, misfit, fit):
    handoff = await waiting_for(mq, hint)
    with pytest.raises(SchemaError):
        await handoff.signal("approval", misfit)
    assert await handoff.signal("approval", fit)
    await mq.drain()
    assert (await handoff.status()).execution == "completed"


def even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


def after_start(end, info):
    return even(end - info.data["start"]) and end


class Span(TypedDict):
    start: int
    end: Annotated[int, AfterValidator(after_start)]


@pytest.mark.parametrize(
    ("hint", "value", "taken"),
    [
        (Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True)], " Ab ", "ab"),
        (Annotated[float, AfterValidator(lambda x: x.is_integer() * x)], 3, 3.0),
        (Annotated[Decimal, Field(le=Decimal("Infinity"))], Decimal(1), Decimal(1)),
        (float, 3, 3),
    ],
)
async def test_a_value_from_code_is_converted_only_as_its_wait_asks(mq, hint, value, taken):
    handoff = await waiting_for(mq, hint)
    assert await handoff.signal("approval", value)
    await mq.drain()
    assert await result(handoff) == repr(taken)


@pytest.mark.parametrize(
    ("hint", "misfit", "fit"),
    [
        (Annotated[int, AfterValidator(even)], 3, 4),
        (Annotated[str, AfterValidator(lambda key: {"a": "a"}[key])], "it is odd", "a"),
        (Annotated[Span, AfterValidator(dict)], {"start": 1, "end": 2}, {"start": 1, "end": 3}),
        (tuple[Annotated[Decimal, AfterValidator(even)], ...], (Decimal(3),), (Decimal(4),)),
    ],
)
async def test_a_waits_own_validator_sets_aside_a_value_from_code(mq, hint, misfit, fit):
    handoff = await waiting_for(mq, hint)
    await handoff.signal("approval", misfit)
    await mq.drain()
    assert "it is odd" in str(await mq.admin.show(handoff.id))
    assert await handoff.signal("approval", fit)
    await mq.drain()
    assert await result(handoff) == repr(fit)


@pytest.mark.parametrize("is_typed_in", [False, True])
@pytest.mark.parametrize(
    ("hint", "value", "taken"),
    [
        (str, HALF, HALF),
        (Note, {"text": HALF}, Note(HALF)),
        (Dated, {"text": HALF, "day": "2030-01-02"}, Dated(text=HALF, day=date(2030, 1, 2))),
    ],
    ids=["text", "dataclass", "model"],
)
async def test_an_answer_may_hold_half_an_emoji(mq, hint, value, taken, is_typed_in):
    handoff = await waiting_for(mq, hint)
    if is_typed_in:
        await mq.admin.signal(handoff.id, "approval", json.dumps(value))
    else:
        assert await handoff.signal("approval", value)
    await mq.drain()
    assert await result(handoff) == repr(taken)


async def test_half_an_emoji_hides_neither_a_prompt_nor_a_yes(mq):
    channel = mq.channel("c")
    channel.consumer(lambda _, ctx: ctx.wait("go", bool | str, prompt=f"Refund 40? {HALF}"))
    handoff = await channel.send(0)
    await mq.drain()
    assert "Refund 40? fine \ufffd" in (await visit(mq, "/waits")).text
    with pytest.raises(ConfigError):
        await handoff.signal("go", "yes \ud83d")


@pytest.mark.parametrize("is_taken", [False, True])
async def test_an_answer_that_a_cancel_overtook_does_not_read_as_done(mq, is_taken):
    channel = mq.channel("c")
    channel.consumer(lambda _, ctx: ctx.wait("first", bool) and ctx.wait("second", bool))
    handoff = await channel.send(0)
    await mq.drain()
    tab = await visit(mq, "/waits")
    answered = await tab.submit(value="true")
    if is_taken:
        await mq.drain()
    assert await handoff.cancel()
    await mq.drain()
    reloaded, again = await answered.reload(), await tab.submit(value="true")
    if is_taken:
        assert "1 done" in reloaded.text and "already answered so" in again.text
    else:
        for page in reloaded, again:
            assert "1 skipped" in page.text and "cancelled before a worker took" in page.text
