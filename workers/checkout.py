"""The receiving agent: `handoff-mq worker workers.checkout:mq`."""

import uuid

from handoff_mq import Context
from workers.channels import Quote, checkout, mq
from workers.webhook import order_placed

__all__ = ["mq"]


async def reserve(quote: Quote) -> str:
    """Stands for a call that costs money to repeat."""
    return f"order-{uuid.uuid4().hex[:8]}"


@checkout.consumer(concurrency=20)
async def finalize(quote: Quote, ctx: Context) -> str:
    order_id = await ctx.step("reserve", reserve, quote)
    ctx.require_fresh(margin="10s")
    ctx.send_on_complete(order_placed, {"order": order_id, "total": str(quote.total)}, key=order_id)
    return order_id
