"""The transport port, on RabbitMQ and embedded."""

from handoff_mq.settings import EMBEDDED, Settings
from handoff_mq.transports.embedded import EmbeddedTransport
from handoff_mq.transports.port import Receive, Transport


def make_transport(settings: Settings, receive: Receive) -> Transport:
    if settings.broker == EMBEDDED:
        return EmbeddedTransport(receive)
    from handoff_mq.transports.rabbitmq import RabbitTransport

    return RabbitTransport(settings.broker, settings.namespace, receive)
