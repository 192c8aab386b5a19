"""A channel's migrations reach its class in a graph's recorded state."""

from dataclasses import dataclass
from typing import TypedDict

import pytest

pytest.importorskip("langgraph")

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from handoff_mq.integrations import langgraph
from tests.support.waiting import result


@dataclass
class Order:
    total: int


class State(TypedDict):
    parts: list[Order]
    billed: int


async def test_a_graph_that_waits_through_a_deploy_gets_its_orders_migrated(make_mq):
    splits = []

    def split(state):
        splits.append(1)
        return {"parts": [Order(20), Order(20)]}

    def bill(state):
        interrupt("Bill it?")
        return {"billed": sum(part.total for part in state["parts"])}

    graph = StateGraph(State).add_sequence([split, bill]).add_edge(START, "split").compile()

    def release(version):
        orders = (mq := make_mq()).channel("orders", Order, version=version)
        if version == 2:
            orders.migration(from_version=1)(lambda old: old | {"total": old["total"] * 100})

        @orders.consumer
        async def handle(order):
            return (await langgraph.run(graph, {"parts": []}))["billed"]

        return mq, orders

    old, orders = release(1)
    handoff = await orders.send(Order(40))
    await old.drain()
    [wait] = await handoff.waits()
    await handoff.signal(wait.name, True)
    await release(2)[0].drain()
    assert (await result(handoff), splits) == (4000, [1])
