"""The sending agent: `python -m workers.pricing [REQUEST_ID]...` prices each request once."""

import asyncio
import sys
from contextlib import suppress
from decimal import Decimal

from handoff_mq import Stale
from workers.channels import Quote, checkout


@checkout.publisher(key=lambda request_id: request_id)
async def price(request_id: str) -> Quote:
    return Quote(request_id, Decimal("19.90"))


async def main(request_ids: list[str]) -> None:
    for request_id in request_ids:
        with suppress(Stale):  # it was priced and handed off long ago, and the result still stands
            await price(request_id)
        print(request_id, "became", await checkout.handoff(request_id).result(timeout=60))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
