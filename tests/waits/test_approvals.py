"""What a person types at an approval does what was meant, or is refused with the cause."""

import html
import json
import sqlite3

import httpx
import pytest
from pydantic_ai import ToolApproved, ToolDenied

from handoff_mq import ConfigError
from handoff_mq.integrations.runs import Run
from tests.support.waiting import result

AGENTS = "agent#1/approval-call_7"
CONSENT = ["true", "True", " yes\n", '"true"', "Y", "1", "OK!", "Approved by Ann", '{"go": true}']


@pytest.fixture
def waiting(mq):
    """Sends a handoff that waits as an agent's approval does, or else for the type given."""

    async def waiting(name=AGENTS, type=None):
        channel = mq.channel("c")

        @channel.consumer
        async def handle(_, ctx):
            if type:
                return repr(await ctx.wait(name, type))
            run = await Run.begin("agent")
            return repr(await run.approval("call_7", "refund", {}, ToolApproved | ToolDenied))

        handoff = await channel.send(None)
        await mq.drain()
        assert [wait.name for wait in await handoff.waits()] == [name]
        return handoff

    return waiting


async def received(mq, handoff):
    await mq.drain()
    return await result(handoff)


def console(mq):
    transport = httpx.ASGITransport(mq.console(), client=("127.0.0.1", 1))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


@pytest.mark.parametrize(
    "value", [True, False, "Too much.", "no", "Yesterday's was enough", ToolDenied("No.")]
)
async def test_code_approves_refuses_or_gives_a_reason(mq, waiting, value):
    handoff = await waiting()
    assert await handoff.signal(AGENTS, value)
    assert await received(mq, handoff) == repr(value)


@pytest.mark.parametrize(("name", "type"), [(AGENTS, None), ("mine", bool | str)])
async def test_text_that_says_yes_is_never_stored_as_a_refusal(mq, waiting, name, type):
    handoff = await waiting(name, type)
    for text in CONSENT:
        with pytest.raises(ConfigError, match="would refuse it"):
            await handoff.signal(name, text)
        with pytest.raises(ConfigError, match="would refuse it"):
            await mq.admin.signal(handoff.id, name, json.dumps(text))
    assert await handoff.signal(name, True)
    assert await received(mq, handoff) == "True"


async def test_it_is_checked_when_early_and_in_a_transaction(mq, waiting, tmp_path):
    with pytest.raises(ConfigError, match="would refuse it"):
        await mq.channel("early").handoff("k").signal(AGENTS, "yes")
    handoff, connection = await waiting("mine", bool | str), sqlite3.connect(tmp_path / "store.db")
    with pytest.raises(ConfigError, match="would refuse it"), connection:
        connection.execute("BEGIN")
        await handoff.signal("mine", "yes", tx=connection)
    connection.close()


async def test_a_wait_for_text_takes_any(mq, waiting):
    handoff = await waiting("reply", str)
    with pytest.raises(ConfigError, match="must be JSON"):
        await mq.admin.signal(handoff.id, "reply", "yes")
    assert await handoff.signal("reply", "yes")
    assert await received(mq, handoff) == "'yes'"


@pytest.mark.parametrize(
    ("typed", "reason", "value"),
    [
        *[(word, "", True) for word in ("true", "True", "YES", "y", " approve\n")],
        *[(word, " ", False) for word in ("false", "False", "no", "refuse")],
        ("no", "Too much.", "Too much."),
        ("false", "OK up to 20 only", "No: OK up to 20 only"),
        ('"Too much."', "", "Too much."),
        ('{"message": "No."}', "", ToolDenied("No.")),
        ('{"override_args": {"cents": 5}}', "", ToolApproved(override_args={"cents": 5})),
    ],
)
async def test_an_operator_types_an_answer(mq, waiting, typed, reason, value):
    handoff = await waiting()
    assert (await mq.admin.signal(handoff.id, AGENTS, typed, reason=reason)).outcome == "done"
    assert await received(mq, handoff) == repr(value)


async def test_an_answer_in_doubt_leaves_the_wait_open(mq, waiting):
    handoff = await waiting()
    for typed, reason, cause in [
        ("true", "Looks fine.", "only with a refusal"),
        ("", "Looks fine.", "only with a refusal"),
        ("too much", "", "a reason goes in --reason"),
        ("", "", "needs an answer"),
        ("{}", "", "needs an answer"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await mq.admin.signal(handoff.id, AGENTS, typed, reason=reason)
    for typed in ("1", '{"approved": false}'):
        assert (await mq.admin.signal(handoff.id, AGENTS, typed)).outcome == "refused"
    assert len(await handoff.waits()) == 1


async def test_a_wait_for_a_bool_takes_only_true_or_false(mq, waiting):
    handoff = await waiting("go", bool)
    with pytest.raises(ConfigError, match="takes no reason"):
        await mq.admin.signal(handoff.id, "go", "false", reason="Too much.")
    assert (await mq.admin.signal(handoff.id, "go", '"false"')).outcome == "refused"
    assert "<textarea" not in (await console(mq).get("/waits")).text
    with pytest.raises(ConfigError, match="give true or false"):
        await mq.admin.signal(handoff.id, "go", "No")
    await mq.admin.signal(handoff.id, "go", "false")
    assert await received(mq, handoff) == "False"


async def test_an_agents_approval_that_was_stored_as_a_bool_takes_a_reason(mq):
    channel, types = mq.channel("c"), [bool]

    @channel.consumer
    async def handle(_, ctx):
        return await ctx.wait(AGENTS, types[0])

    handoff = await channel.send(None)
    await mq.drain()
    types[0] = bool | str
    assert ">Refuse<" in (await console(mq).get("/waits")).text
    await mq.admin.signal(handoff.id, AGENTS, "false", reason="Too much.")
    assert await received(mq, handoff) == "Too much."


async def test_the_command(mq, waiting, app):
    handoff = await waiting()
    quoted = await app.command("signal", handoff.id, AGENTS, '"true"')
    assert quoted.returncode and "would refuse it" in quoted.stderr
    done = await app.command("signal", handoff.id, AGENTS, "no", "--reason", "Too much.")
    assert done.returncode == 0
    assert await received(mq, handoff) == "'Too much.'"


@pytest.mark.parametrize(
    ("button", "reason", "value"),
    [("true", "", True), ("false", "", False), ("false", "No.", "No.")],
)
async def test_the_console_has_two_buttons_and_a_reason(mq, waiting, button, reason, value):
    handoff, visitor = await waiting(), console(mq)
    for address in ("/waits", f"/handoffs/{handoff.id}"):
        page = (await visitor.get(address)).text
        assert 'value="true" class="primary">Approve<' in page and 'value="false">Refuse<' in page
    form = {"action": "signal", "id": handoff.id, "name": AGENTS, "redirect": "on"}

    unsure = await visitor.post("/repair", data=form | {"value": "true", "reason": "Too much."})
    assert unsure.status_code == 400 and "Too much.</textarea>" in unsure.text
    assert 'press "Refuse", or clear the reason' in html.unescape(unsure.text)

    answer = await visitor.post("/repair", data=form | {"value": button, "reason": reason})
    assert answer.status_code == 303
    assert await received(mq, handoff) == repr(value)


async def test_the_console_takes_a_frameworks_own_answer(mq, waiting):
    handoff, visitor = await waiting(), console(mq)
    assert 'name="other"' in (await visitor.get("/waits")).text
    form = {"action": "signal", "id": handoff.id, "name": AGENTS, "redirect": "on"}
    form["other"] = '{"override_args": {"cents": 5}}'
    unsure = await visitor.post("/repair", data=form | {"value": "true"})
    assert unsure.status_code == 400 and form["other"] in html.unescape(unsure.text)
    assert (await visitor.post("/repair", data=form)).status_code == 303
    assert await received(mq, handoff) == repr(ToolApproved(override_args={"cents": 5}))
