"""The agent: `handoff-mq worker workers.agent:mq`. `AGENT_MODEL` names a real model."""

import os

from pydantic_ai import Agent

from handoff_mq import Context
from handoff_mq.integrations.pydantic_ai import Durable
from workers.channels import Ticket, mq, tickets
from workers.mail import Email, email
from workers.scripted import scripted_model

__all__ = ["mq"]

agent = Agent(
    os.environ.get("AGENT_MODEL") or scripted_model,
    name="support",
    instructions="Look the order up. Refund it if it arrived damaged. Then write to the customer.",
    capabilities=[Durable(stream=True)],
)


@agent.tool_plain
def look_up_order(order: str) -> dict[str, int | str]:
    """What was ordered, and its price in cents."""
    return {"item": "a teapot", "cents": 4000}


@agent.tool_plain(requires_approval=True, metadata={"repeat": False})
def refund(order: str, cents: int) -> str:
    """Pay the customer back."""
    print(f"refunded {cents} cents for order {order}", flush=True)
    return "refunded"


@tickets.consumer
async def answer(ticket: Ticket, ctx: Context) -> str:
    reply = (await agent.run(ticket.message)).output
    ctx.send_on_complete(email, Email(ticket.email, reply))
    return reply
