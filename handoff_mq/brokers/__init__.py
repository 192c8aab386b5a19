"""The transport port, on RabbitMQ and embedded."""

from handoff_mq.brokers.embedded import EmbeddedTransport
from handoff_mq.brokers.port import Address, Receive, Transport
from handoff_mq.settings import EMBEDDED, Settings


async def _receive_nothing(address: Address, body: bytes) -> None:
    raise RuntimeError("this transport was made to consume no queue")


def make_transport(settings: Settings, receive: Receive = _receive_nothing) -> Transport:
    if settings.broker == EMBEDDED:
        return EmbeddedTransport(receive)
    from handoff_mq.brokers.rabbitmq import RabbitTransport

    return RabbitTransport(settings.broker, settings.namespace, receive)
