"""In a long run, a turn does not do again the work of the turns before it."""

import os
import re
from unittest.mock import Mock

import zstandard
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.long_runs import with_langgraph, with_pydantic_ai
from handoff_mq.integrations.langgraph import requests
from handoff_mq.integrations.langgraph.log import Codec, EntryKind, Record
from tests.support.waiting import result, until


async def test_an_agent_is_not_replayed_for_its_later_approvals(mq):
    channel, run, calls = mq.channel("questions", str, result=str), with_pydantic_ai(50, True), []

    @channel.consumer
    async def answer(question):
        calls.append(question)
        return await run(question)

    async with mq.running():
        handoff = await channel.send("question")
        for _ in range(5):
            await until(handoff.waits)
            await handoff.signal((await handoff.waits())[0].name, True)
        assert await result(handoff) == "done"
    assert len(calls) <= 2, "only the first approval comes early enough for a replay to be cheap"


async def test_a_graph_searches_each_message_for_dates_once_and_prints_no_conversation(
    mq, monkeypatch
):
    monkeypatch.setattr(requests, "_CLOCK", clock := Mock(re.Pattern, wraps=requests._CLOCK))
    monkeypatch.setattr("langchain_core.callbacks.manager.get_buffer_string", printed := Mock())
    channel = mq.channel("questions", str, result=str)
    channel.consumer(with_langgraph(20, True))
    handoff = await channel.send("question")
    await mq.drain()
    assert await result(handoff) == "done"
    assert (clock.sub.call_count, printed.call_count) == (41, 0)


async def test_a_graph_does_not_load_its_threads_messages_at_each_checkpoint(mq, monkeypatch):
    made, make = [], ToolMessage.__init__
    monkeypatch.setattr(
        ToolMessage, "__init__", lambda *args, **fields: made.append(make(*args, **fields))
    )
    channel = mq.channel("questions", str, result=str)
    channel.consumer(with_langgraph(30, True, InMemorySaver))
    handoff = await channel.send("question")
    await mq.drain()
    assert await result(handoff) == "done"
    assert 30 <= len(made) <= 4 * 30


def test_a_small_record_is_compressed_against_the_end_of_a_long_checkpoint(monkeypatch):
    indexed = Mock(wraps=zstandard.ZstdCompressor)
    monkeypatch.setattr(zstandard, "ZstdCompressor", indexed)
    state, replies = os.urandom(1 << 20), [os.urandom(10_000) for _ in range(20)]
    records = [
        Record(EntryKind.CHECKPOINT, "run", "", "", state),
        *(Record(EntryKind.VALUE, "run", "", "note", reply) for reply in replies),
        *(Record(EntryKind.WRITES, "run", "", "task", reply) for reply in replies),
        Record(EntryKind.CHECKPOINT, "run", "", "", b"".join([b"next", state, *replies])),
    ]
    stored = list(map(Codec().write, records))
    assert list(map(Codec().read, stored)) == records
    assert sum(map(len, stored)) < 1.01 * len(records[-1].data)
    assert len(indexed.call_args_list[1].kwargs["dict_data"]) < 64 << 10
