"""What the two agents agree on. The store and the broker come from the environment."""

from dataclasses import dataclass
from decimal import Decimal

from handoff_mq import HandoffMQ


@dataclass(frozen=True)
class Quote:
    request_id: str
    total: Decimal


mq = HandoffMQ()
checkout = mq.channel("checkout", Quote, result=str, ttl="5m", min_consumers=1)
