"""Namespaces, patterns, IP addresses, and the zones of dateutil and pytz."""

import io
import re
import time
from datetime import datetime, timedelta
from importlib.resources import files
from ipaddress import IPv6Address, ip_address, ip_interface, ip_network
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import cbor2
import pydantic
import pytest
from dateutil import tz

from handoff_mq import SchemaError, SerializationError
from handoff_mq.records.status import Reason, Refused
from handoff_mq.state.outline import outline
from tests.state.codec import cross, encode, schema

VALUES = [
    SimpleNamespace(b=1, a=SimpleNamespace(items=[(1, 2.0)]), **{"not a name": None}),
    re.compile(r"(?i)a+\udc80", re.MULTILINE),
    re.compile("\\w\udc80", re.ASCII | re.VERBOSE),
    re.compile(rb"\xff+", re.DOTALL),
    *map(ip_address, ["10.0.0.1", "::ffff:10.0.0.1", "fe80::1%eth0"]),
    *map(ip_network, ["10.0.0.0/8", "2001:db8::/32", "fe80::%eth0/64"]),
    *map(ip_interface, ["10.0.0.1/8", "fe80::1%eth0/64"]),
]
ZONES = [
    tz.tzutc(),
    tz.tzoffset(None, -3600),
    tz.tzoffset("IST", 19800),
    tz.gettz("Europe/Paris"),
    tz.gettz("Etc/GMT+3"),
    tz.gettz("UTC"),
    tz.gettz("UTC+3"),
    tz.tzstr("UTC+3", posix_offset=True),
]


def facts(moment):
    return repr(moment), moment.utcoffset(), moment.tzname(), moment.dst()


@pytest.mark.parametrize("sent", VALUES, ids=ascii)
def test_a_value_arrives_exactly(sent):
    got = cross(sent, type(sent))
    assert type(got) is type(sent) and got == sent and repr(got) == repr(sent)


@pytest.mark.parametrize("zone", ZONES, ids=repr)
@pytest.mark.parametrize("fold", [0, 1])
def test_a_dateutil_zone_arrives_exactly_and_without_a_path(zone, fold):
    sent = datetime(2024, 10, 27, 2, 30, tzinfo=zone, fold=fold)
    assert facts(cross(sent)) == facts(sent)
    assert b"zoneinfo" not in encode(sent)


def test_a_pytz_zone_keeps_its_offset():
    pytz = pytest.importorskip("pytz")
    paris, naive = pytz.timezone("Europe/Paris"), datetime(2024, 10, 27, 2, 30)
    zones = [pytz.utc, pytz.FixedOffset(90), pytz.timezone("Etc/GMT+3"), paris]
    moments = [paris.localize(naive, is_dst) for is_dst in (True, False)]
    for sent in moments + [naive.replace(tzinfo=zone) for zone in zones]:
        assert facts(cross(sent)) == facts(sent)


@pytest.fixture
def move_to(monkeypatch):
    def move(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


def test_a_local_zone_keeps_the_senders_offset(move_to):
    move_to("JST-9")
    data = encode(datetime(2024, 7, 1, tzinfo=tz.tzlocal()))
    move_to("EST5EDT,M3.2.0,M11.1.0")
    got = schema().decode(data, 1)
    assert type(got.tzinfo) is tz.tzlocal
    assert (got.utcoffset(), got.tzname()) == (timedelta(hours=9), "JST")


def test_a_zone_that_only_this_machine_knows_is_refused(move_to):
    move_to("EST5EDT,M3.2.0,M11.1.0")
    tokyo = files("tzdata").joinpath("zoneinfo/Asia/Tokyo").read_bytes()
    for zone in (tz.tzlocal(), tz.tzfile(io.BytesIO(tokyo)), tz.tzfile(io.BytesIO(tokyo), "UTC")):
        sent = datetime(2024, 7, 1, tzinfo=zone)
        with pytest.raises(SerializationError, match="astimezone"):
            encode(sent)
        assert cross(sent.astimezone(ZoneInfo("Europe/Paris"))) == sent


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        (["dateutil.zone", "Mars/Olympus"], Reason.SCHEMA_MISMATCH),
        (["dateutil.zone", "/no/such/file"], Reason.UNDECODABLE),
        (["dateutil.zone", "Europe/../UTC"], Reason.UNDECODABLE),
        (["pattern", 32, "("], Reason.UNDECODABLE),
        (["ipv4address", "::1"], Reason.UNDECODABLE),
    ],
)
def test_what_cannot_be_built_is_refused_by_the_receiver(stored, reason):
    with pytest.raises(Refused) as refused:
        schema().decode(cbor2.dumps(cbor2.CBORTag(27, stored)), 1)
    assert refused.value.reason is reason


def test_a_namespace_is_walked_like_any_container():
    looped = SimpleNamespace()
    looped.me = looped
    with pytest.raises(SerializationError, match="contains itself"):
        encode(looped)
    with pytest.raises(SerializationError, match=r"state\['out'\]: .*live object"):
        encode(SimpleNamespace(out=print))


def test_annotations_are_checked():
    class Rule(pydantic.BaseModel):
        match: re.Pattern[str]
        host: pydantic.IPvAnyAddress
        net: pydantic.IPvAnyNetwork

    rule = Rule(match="a+", host="::1", net="10.0.0.0/8")
    assert cross(rule, Rule) == rule
    for hint in (re.Pattern[str], IPv6Address):
        with pytest.raises(SchemaError, match="found str"):
            encode("::1", hint)
    assert cross(re.compile(b"a"), re.Pattern[bytes]).pattern == b"a"
    with pytest.raises(SchemaError, match="expected str, found bytes"):
        encode(re.compile(b"a"), re.Pattern[str])


def test_outlines_are_readable():
    state = [SimpleNamespace(a=1), re.compile("a+", re.I), ip_network("10.0.0.0/8"), ZONES[3]]
    assert outline(encode(state)) == [
        {"$namespace": {"a": 1}},
        {"$pattern": "a+", "flags": "re.IGNORECASE|re.UNICODE"},
        {"$ipv4network": "10.0.0.0/8"},
        {"$dateutil.zone": "Europe/Paris"},
    ]
