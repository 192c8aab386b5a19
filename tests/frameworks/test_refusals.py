"""What each provider answers when it refuses a call, as each framework's real client reports it."""

import json
import os
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it fetches the prices

import agents
import boto3
import botocore.config
import pydantic_ai
import pytest
from agents.extensions.models.litellm_model import LitellmModel
from anthropic import AsyncAnthropic
from google import genai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.bedrock import BedrockProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from handoff_mq import RetryAfter
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.integrations import langgraph, openai_agents
from handoff_mq.integrations.providers import refusals
from handoff_mq.integrations.pydantic_ai import Durable
from handoff_mq.limits.limiter import read_usage
from tests.support import inside
from tests.support.waiting import result

agents.set_tracing_disabled(True)

CLAUDE, GEMINI, ON_BEDROCK = "claude-sonnet-4-6", "gemini-2.5-flash", "anthropic.claude-sonnet-4-6"
SOON, FAILS = "after a pause of our own", "an ordinary failure"


class Answer(NamedTuple):
    status: int
    body: object
    headers: dict = {}
    is_stream: bool = False


class Answering(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, body, headers, _ = self.server.answer
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        usual = {"content-type": "application/json", "content-length": len(body)}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    """On loopback, since botocore and LiteLLM take no transport of httpx's."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Answering) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _no_outside_calls(monkeypatch):
    settings = {"no_proxy": "127.0.0.1", "LANGSMITH_TRACING": "false"}
    settings |= {"AWS_EC2_METADATA_DISABLED": "true", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def openai_client(url):
    return AsyncOpenAI(api_key="test", base_url=url, max_retries=0)


def bedrock_client(url, service="bedrock-runtime"):
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    return boto3.client(service, "us-east-1", endpoint_url=url, config=config, **keys)


async def with_pydantic_ai(provider, url, uses, stream):
    if provider == "openai":
        model = OpenAIResponsesModel("m", provider=OpenAIProvider(openai_client=openai_client(url)))
    elif provider == "anthropic":
        client = AsyncAnthropic(api_key="test", base_url=url, max_retries=0, timeout=30)
        model = AnthropicModel(CLAUDE, provider=AnthropicProvider(anthropic_client=client))
    elif provider == "gemini":
        client = genai.Client(api_key="test", http_options={"base_url": url})
        model = GoogleModel(GEMINI, provider=GoogleProvider(client=client))
    else:
        bedrock = BedrockProvider(bedrock_client=bedrock_client(url))
        model = BedrockConverseModel(ON_BEDROCK, provider=bedrock)
    agent = pydantic_ai.Agent(model, capabilities=[Durable(uses, stream=stream)])
    await agent.run("Hello.", model_settings={"max_tokens": 100})


async def with_langgraph(provider, url, uses, stream):
    options = {"api_key": "test", "base_url": url, "max_retries": 0}
    if provider == "openai":
        model = ChatOpenAI(model="m", use_responses_api=True, **options)
    elif provider == "anthropic":
        model = ChatAnthropic(model=CLAUDE, **options)
    elif provider == "gemini":
        model = ChatGoogleGenerativeAI(model=GEMINI, **options | {"max_retries": 1})
    else:
        clients = {"client": bedrock_client(url), "bedrock_client": bedrock_client(url, "bedrock")}
        model = ChatBedrockConverse(model=ON_BEDROCK, disable_streaming=False, **clients)
    question = {"messages": [("user", "Hello.")]}
    await langgraph.run(create_agent(model, []), question, uses=uses, stream=stream)


async def with_openai_agents(provider, url, uses, stream):
    """It reaches the other providers through LiteLLM."""
    names = {"anthropic": CLAUDE, "gemini": GEMINI, "bedrock": f"converse/{ON_BEDROCK}"}
    if provider == "openai":
        model = agents.OpenAIResponsesModel("m", openai_client(url))
    else:
        model = LitellmModel(f"{provider}/{names[provider]}", base_url=url, api_key="test")
    await openai_agents.run(agents.Agent("a", model=model), "Hello.", uses=uses, stream=stream)


@pytest.fixture(params=[with_pydantic_ai, with_langgraph, with_openai_agents])
def call(request, mq, server):
    """Runs an agent that gets this answer. Returns the seconds of its `RetryAfter`, or `FAILS`."""

    async def call(provider, answer):
        server.answer, url = answer, f"http://127.0.0.1:{server.server_port}"
        channel, limit = mq.channel("c"), mq.limit("llm", tokens="90k/h")

        @channel.consumer(max_attempts=1)
        async def handle(_):
            try:
                await request.param(provider, url, limit, answer.is_stream)
            except Exception as error:
                if "Said." not in repr(error.__cause__) + repr(error):
                    raise  # it does not come from the answer
                return error.seconds if isinstance(error, RetryAfter) else FAILS

        handoff = await channel.send(None)
        await mq.drain()
        return await result(handoff)

    return call


async def usage_of(mq):
    return (await read_usage(inside.repository(mq), "llm", BRIEF))[0]


def in_stream(*events):
    lines = [
        f"event: {one.get('type')}\n" * ("type" in one) + f"data: {json.dumps(one)}\n\n"
        for one in events
    ]
    return Answer(200, "".join(lines).encode(), {"content-type": "text/event-stream"}, True)


def openai_error(code, message=""):
    return {"error": {"type": code, "code": code, "message": f"Said. {message}"}}


def anthropic_error(type, message=""):
    return {"type": "error", "error": {"type": type, "message": f"Said. {message}"}}


def gemini_error(quota, message=""):
    rpc = "type.googleapis.com/google.rpc"
    details = [
        {"@type": f"{rpc}.QuotaFailure", "violations": [{"quotaId": f"GenerateRequests{quota}"}]},
        {"@type": f"{rpc}.RetryInfo", "retryDelay": "37s"},
    ]
    error = {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": f"Said. {message}"}
    return {"error": error | {"details": details}}


def bedrock_error(status, code, message=""):
    return Answer(status, {"message": f"Said. {message}"}, {"x-amzn-ErrorType": code})


def bedrock_in_stream(code):
    """One frame of AWS's event stream."""
    fields = {":message-type": "exception", ":exception-type": code}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = b'{"message": "Said."}'
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    frame += struct.pack(">I", zlib.crc32(frame))
    return Answer(200, frame, {"content-type": "application/vnd.amazon.eventstream"}, True)


RESPONSE = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
RESPONSE |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
CREATED = {"type": "response.created", "sequence_number": 0, "response": RESPONSE}
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": CLAUDE, "content": []}
MESSAGE |= {"usage": {"input_tokens": 5, "output_tokens": 1}}
STARTED = {"type": "message_start", "message": MESSAGE}
LIMITED = openai_error("rate_limit_exceeded", "Please try again in 1m2.5s.")
FAILED = {"type": "response.failed", "response": RESPONSE | {"status": "failed"} | LIMITED}
OVERLOADED = {"error": {"code": 503, "status": "UNAVAILABLE", "message": "Said. It is overloaded."}}

ANSWERS = {
    "openai 429": (Answer(429, LIMITED), 62.5),
    "openai 429 with a header": (Answer(429, LIMITED, {"Retry-After": "90"}), 90),
    "openai error in a stream": (in_stream(CREATED, {"type": "error"} | LIMITED), 62.5),
    "openai failed response in a stream": (in_stream(CREATED, FAILED), 62.5),
    "openai without credit": (Answer(429, openai_error("insufficient_quota")), FAILS),
    "openai call above the quota": (
        Answer(429, openai_error("rate_limit_exceeded", "Request too large for m.")),
        FAILS,
    ),
    "openai 400 that quotes the prompt": (
        Answer(400, openai_error("invalid_value", "Invalid: {'code': 'rate_limit_exceeded'}")),
        FAILS,
    ),
    "anthropic 429": (Answer(429, anthropic_error("rate_limit_error"), {"retry-after": "37"}), 37),
    "anthropic 529": (Answer(529, anthropic_error("overloaded_error")), SOON),
    "anthropic 429 in a stream": (
        in_stream(STARTED, anthropic_error("rate_limit_error", "It exceeds the rate limit.")),
        SOON,
    ),
    "anthropic 529 in a stream": (
        in_stream(STARTED, anthropic_error("overloaded_error", "Overloaded")),
        SOON,
    ),
    "anthropic 500": (Answer(500, anthropic_error("api_error")), FAILS),
    "gemini 429": (Answer(429, gemini_error("PerMinute")), 37),
    "gemini 429 in a stream": (in_stream(gemini_error("PerMinute", "Please retry in 37s.")), 37),
    "gemini daily quota": (Answer(429, gemini_error("PerDay")), 3600),
    "gemini overloaded": (Answer(503, OVERLOADED), SOON),
    "bedrock throttling": (bedrock_error(429, "ThrottlingException"), SOON),
    "bedrock throttling in a stream": (bedrock_in_stream("throttlingException"), SOON),
    "bedrock daily quota": (
        bedrock_error(429, "ThrottlingException", "Too many tokens per day."),
        3600,
    ),
    "bedrock bad request": (bedrock_error(400, "ValidationException"), FAILS),
}


@pytest.mark.parametrize("name", ANSWERS)
async def test_a_refusal_postpones_the_run_and_holds_the_limit(mq, call, name):
    answer, expected = ANSWERS[name]
    before = await inside.repository(mq).now(BRIEF)
    outcome = await call(name.split()[0], answer)
    assert outcome == expected or (expected == SOON and outcome != FAILS and outcome <= 2)
    if expected != SOON:
        held_ms = (await usage_of(mq)).held_until - before
        assert held_ms <= 0 if expected == FAILS else held_ms > 900 * expected


TEXT = {"type": "output_text", "text": "Hi.", "annotations": []}
SAID = {"id": "m", "type": "message", "role": "assistant", "status": "completed", "content": [TEXT]}
CACHED = {
    "anthropic": MESSAGE
    | {"content": [{"type": "text", "text": "Hi."}], "stop_reason": "end_turn"}
    | {
        "usage": {"input_tokens": 30, "output_tokens": 50}
        | {"cache_read_input_tokens": 80_000, "cache_creation_input_tokens": 20}
    },
    "openai": RESPONSE
    | {"status": "completed", "output": [SAID]}
    | {
        "usage": {"input_tokens": 80_050, "output_tokens": 50, "total_tokens": 80_100}
        | {"input_tokens_details": {"cached_tokens": 80_000, "cache_write_tokens": 0}}
        | {"output_tokens_details": {"reasoning_tokens": 0}}
    },
}


@pytest.mark.parametrize("provider", CACHED)
async def test_a_limit_is_charged_for_cache_writes_and_not_for_reads(mq, call, provider):
    assert await call(provider, Answer(200, CACHED[provider])) is None
    assert (await usage_of(mq)).tokens.used == 100


def failing(message, **fields):
    error = RuntimeError(message)
    vars(error).update(fields)
    return error


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Please try again in 250ms.", 0.25),
        ("Please retry after 20 seconds.", 20),
        ("Limit reached on requests per day. Please try again in 7m12s.", 432),
        ("Try again in 1.2.3s.", None),
        ("Try again in 9999h.", 86_400),
    ],
)
def test_a_delay_is_read_from_a_message(message, seconds):
    assert [found.seconds for found in refusals(failing(message, status_code=429))] == [seconds]


def test_each_member_of_a_group_is_judged_by_itself():
    broke, busy = failing("insufficient_quota", status_code=429), failing("", status_code=529)
    wrapped = RuntimeError("every model has failed")
    wrapped.__cause__ = ExceptionGroup("", [broke, ExceptionGroup("", [busy, ValueError()])])
    assert refusals(wrapped) == [(busy, None)]
