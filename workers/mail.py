"""Sends email through the provider at `MAIL_URL`, which drops repeats by `Idempotency-Key`."""

import json
import os
import socket
from dataclasses import asdict, dataclass
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import Request, urlopen

from handoff_mq import NotDelivered, Reject, SinkDelivery
from workers.channels import mq

_TRY_LATER = (408, 429, 503)


@dataclass(frozen=True)
class Email:
    to: str
    text: str


# For a provider that ignores the header, leave `idempotent` out. An open outcome is then `unknown`.
@mq.sink("email", Email, idempotent=True)
def email(message: Email, delivery: SinkDelivery) -> None:
    headers = {"Content-Type": "application/json", "Idempotency-Key": quote(delivery.key)}
    request = Request(os.environ["MAIL_URL"], json.dumps(asdict(message)).encode(), headers)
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
