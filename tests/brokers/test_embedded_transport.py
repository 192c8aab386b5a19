from tests.support.transport_contract import TransportContract


class TestEmbedded(TransportContract):
    pass
