"""A replay of an Agents SDK run has what its filters gave, and what its callbacks counted."""

import copy
import dataclasses
import json

import pytest
from agents import RunConfig, RunContextWrapper, RunHooks, SQLiteSession, function_tool, handoff
from agents.handoffs import nest_handoff_history
from agents.run_config import ModelInputData

from handoff_mq.integrations.runs import Run
from tests.frameworks.comparison import compare
from tests.frameworks.openai_agents_parts import plain, whole_and_streamed
from tests.frameworks.openai_agents_world import Stage, call
from tests.frameworks.provider import prose
from tests.frameworks.test_langgraph_calls import sent
from tests.support.waiting import result


def summary(stage):
    stage.calls.append("summarise")
    return {"role": "user", "content": f"Summary {len(stage.calls)}."}


@whole_and_streamed
async def test_what_a_hook_or_a_tool_adds_to_a_count_of_usage_is_kept(mq, stream):
    def count(usage):
        usage.total_tokens += 100
        usage.input_tokens_details.cached_tokens += 10

    class Counting(RunHooks):
        async def on_llm_end(self, context, agent, response):
            count(context.usage)

    @function_tool
    def search(context: RunContextWrapper) -> str:
        return count(context.usage) or "found"

    def scenario(is_durable):
        stage = Stage(is_durable, boss=[[call("search"), call("search")], "Done."])
        return stage.scene(stage.agent(tools=[search]), stream=stream, hooks=Counting())

    usage = (await compare(mq, scenario)).output[2][1]
    assert (usage.total_tokens, usage.input_tokens_details.cached_tokens) == (424, 42)


@whole_and_streamed
async def test_the_filters_of_a_models_input_and_of_a_session_are_called_once(mq, stream):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), call("refund"), "Done."])

        async def shorten(data):
            data.model_data.input[0]["content"] += "!"
            return ModelInputData([summary(stage), *data.model_data.input], "Be brief.")

        def merge(history, new):
            new[0]["content"] = "Go on."
            return [summary(stage), *history, *new]

        config = RunConfig(call_model_input_filter=shorten, session_input_callback=merge)
        boss, session = stage.agent(tools=[plain(stage)]), SQLiteSession("ann")
        options = {"run_config": config, "session": session, "sees": session.get_items}
        return stage.scene(boss, stream=stream, **options)

    assert (await compare(mq, scenario)).world["calls"].count("summarise") == 4


@whole_and_streamed
@pytest.mark.parametrize("how", ["summarises", "nests", "rewrites"])
async def test_a_handoffs_filter_is_called_once(mq, how, stream):
    def scenario(is_durable):
        stage = Stage(is_durable, boss=[call("refund"), call("transfer_to_clerk")], clerk=["Done."])

        async def shorten(data):
            short = summary(stage)
            if how == "nests":
                return nest_handoff_history(data)
            if how == "summarises":
                return data.clone(input_history=(short,), pre_handoff_items=())
            asked, done = data.pre_handoff_items
            done = dataclasses.replace(done, raw_item=done.raw_item | {"output": short["content"]})
            data.new_items[-1].raw_item["output"] = "Over to you."
            return data.clone(pre_handoff_items=(asked, done))

        clerk = handoff(stage.agent("clerk"), input_filter=shorten)
        return stage.scene(stage.agent(tools=[plain(stage)], handoffs=[clerk]), stream=stream)

    assert (await compare(mq, scenario)).world["calls"].count("summarise") == 1


async def test_a_filter_that_copies_the_history_stores_each_item_once(mq, monkeypatch):
    stage, stored, step = Stage(boss=[*[call("read")] * 8, "Done."]), [], Run.step

    async def noting(run, what, *args, **options):
        value = await step(run, what, *args, **options)
        stored.extend([value] * what.endswith("filter"))
        return value

    monkeypatch.setattr(Run, "step", noting)
    read = function_tool(lambda: prose(len(stage.requests)), name_override="read")
    config = RunConfig(call_model_input_filter=lambda data: copy.deepcopy(data.model_data))

    async def run():
        return (await stage.run(stage.agent(tools=[read]), run_config=config)).final_output

    assert await result(await sent(mq, run))
    assert len(stored) == 9 and json.dumps(stored).count(prose(1)) == 1
