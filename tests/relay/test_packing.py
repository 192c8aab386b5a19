from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.names import derive_id
from handoff_mq.records.status import DeliveryStatus
from handoff_mq.records.wire import decode_message
from handoff_mq.relay.lost_messages import lost
from handoff_mq.relay.shipper import packs


def delivery(key, channel="c", **fields):
    envelope = Envelope(derive_id(channel, key), channel, key, PayloadRef(bytes(32), 9, 1), 0)
    return Delivery(envelope._replace(**fields), DeliveryStatus.SENT, 0, 1)


def keys(found):
    return [
        "".join(e.key for e in decode_message(pack.message.body, Envelope.from_wire)[0])
        for pack in found
    ]


def test_envelopes_share_a_message_by_channel_and_deadline():
    deadlines = {"a": None, "b": None, "c": 5000, "d": 6000, "e": 6001}
    batch = [delivery(key, deadline=at) for key, at in deadlines.items()] + [delivery("f", "other")]
    found = list(packs(batch, now=1000, most=64, max_bytes=10_000))
    assert keys(found) == ["ab", "cd", "e", "f"]
    assert [pack.message.ttl_ms for pack in found] == [None, 5000, 5001, None]
    assert found[2].message.headers == {"handoff-id": derive_id("c", "e"), "idempotency-key": "e"}


def test_a_message_is_bounded_in_count_and_bytes():
    batch = [delivery(key, headers={"padding": "x" * 1000}) for key in "abcde"]
    assert keys(packs(batch, 0, most=1, max_bytes=100_000)) == list("abcde")
    assert keys(packs(batch, 0, most=64, max_bytes=5000)) == ["ab", "cd", "e"]


def test_only_what_the_queue_cannot_still_hold_counts_as_lost():
    waiting = [delivery(key).changed(message_id=key, due_at=at) for at, key in enumerate("abc")]

    def found(depth, overtaken_before=0, now=10_000):
        return "".join(d.envelope.key for d in lost(waiting, depth, overtaken_before, now))

    assert (found(3), found(2), found(0), found(0, now=100)) == ("", "a", "abc", "")
    assert found(50, overtaken_before=2) == "ab"
