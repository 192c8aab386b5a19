"""What the API and the agent agree on. The store and the broker come from the environment."""

import os
from dataclasses import dataclass

from handoff_mq import HandoffMQ

STORE = os.environ.get("HANDOFF_MQ_STORE") or "sqlite:///support.db"


@dataclass(frozen=True)
class Ticket:
    email: str
    message: str


mq = HandoffMQ(STORE)
tickets = mq.channel("tickets", Ticket, result=str, min_consumers=1)
