"""A sink that posts JSON to `WEBHOOK_URL`, whose server drops repeats by `Idempotency-Key`."""

import json
import os
import socket
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import Request, urlopen

from handoff_mq import NotDelivered, Reject, SinkDelivery
from workers.channels import mq

_TRY_LATER = (408, 429, 503)


# For a server that ignores the header, leave `idempotent` out. An open outcome is then `unknown`.
@mq.sink("order-placed", dict[str, str], idempotent=True)
def order_placed(event: dict[str, str], delivery: SinkDelivery) -> None:
    headers = {"Content-Type": "application/json", "Idempotency-Key": quote(delivery.key)}
    request = Request(os.environ["WEBHOOK_URL"], json.dumps(event).encode(), headers)
    try:
        urlopen(request, timeout=10).close()
    except HTTPError as error:
        if error.code in _TRY_LATER:
            raise NotDelivered(f"the server answered {error.code}") from error
        if error.code < 500:
            raise Reject(f"the server answered {error.code}") from error
        raise  # it may have acted before it failed
    except URLError as error:
        if isinstance(error.reason, ConnectionRefusedError | socket.gaierror):
            raise NotDelivered("the server cannot be reached") from error
        raise
