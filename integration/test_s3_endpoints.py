"""Each way to name an S3 endpoint. Every URL holds credentials, so none are looked up."""

import os

import pytest

from handoff_mq import ConfigError
from handoff_mq.remote.transit.objects import ObjectTransit

URL = "s3://test:secret@transit/endpoints?region=us-east-1"


@pytest.fixture(autouse=True)
def never_aws(monkeypatch):
    """If the endpoint under test were overlooked, the last resort is a closed loopback port."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", "https://127.0.0.1:1")
    monkeypatch.setenv("AWS_ENDPOINT", "https://127.0.0.1:1")


async def round_trip(url):
    transit, copy = ObjectTransit(url, "ns"), os.urandom(8)
    await transit.put({("service", "name"): copy})
    assert await transit.get([(("service", "name"), 8)]) == [copy]


@pytest.mark.parametrize(
    "name", ["endpoint", "endpoint_url", "aws_endpoint", "AWS_ENDPOINT_URL", "aws_endpoint_url_s3"]
)
async def test_an_http_endpoint_in_the_url(s3_server, name):
    await round_trip(f"{URL}&{name}=http://127.0.0.1:{s3_server.port}")


@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
@pytest.mark.parametrize("shape", ["http://127.0.0.1:{}", '"HTTP://127.0.0.1:{}/"\n'])
async def test_an_http_endpoint_in_the_environment(s3_server, monkeypatch, name, shape):
    monkeypatch.setenv(name, shape.format(s3_server.port))
    await round_trip(URL)


async def test_the_variable_for_s3_and_the_url_must_agree(s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint := f"http://127.0.0.1:{s3_server.port}")
    await round_trip(f"{URL}&endpoint={endpoint}")
    with pytest.raises(ConfigError, match="AWS_ENDPOINT_URL_S3 names another endpoint"):
        await round_trip(f"{URL}&endpoint=https://127.0.0.1:1")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"{URL}&endpoint_url=127.0.0.1:1", "endpoint_url must be http://"),
        (f"{URL}&endpoint=http://me:hunter2@127.0.0.1:1", "no credentials"),
        (f"{URL}&colour=red", "'colour'"),
        ("s3://test:hunter2/hunter2@transit/copies", "%2F"),
    ],
)
def test_a_mistake_is_named_before_any_request(url, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        ObjectTransit(url, "ns")
    assert "hunter2" not in str(raised.value)


def test_an_empty_variable_is_named(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT", "")
    with pytest.raises(ConfigError, match="AWS_ENDPOINT is empty"):
        ObjectTransit(URL, "ns")
