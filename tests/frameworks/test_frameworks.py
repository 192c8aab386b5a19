"""The frameworks' recipes, and their states across two processes, with real model clients."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.sdks import providers
from tests.support.docs import ROOT, python_blocks
from tests.support.waiting import result, until

pytestmark = pytest.mark.new_interpreters
NO_TRACING = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}

CHAT_COMPLETIONS = """
from agents import OpenAIChatCompletionsModel
model = OpenAIChatCompletionsModel("gpt-4.1", AsyncOpenAI())
"""
DRIVER = """
    import pickle, recipe

    channel = getattr(recipe, sys.argv[2])
    if sys.argv[1] == "send":
        sent = asyncio.run(recipe.start("request-1"))
        pathlib.Path("sent.pickle").write_bytes(pickle.dumps(sent))
    else:
        received = []
        channel.invariant(lambda state: received.append(pickle.loads(pickle.dumps(state))))
        recipe.mq.drain_sync()
        sent = pickle.loads(pathlib.Path("sent.pickle").read_bytes())
        assert received == [sent] and repr(received) == repr([sent])
        note([repr(sent), repr(channel.handoff("request-1").result_sync(timeout=0))])
"""


class Models(BaseHTTPRequestHandler):
    """Answers for OpenAI and Anthropic, and keeps each request."""

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"])).decode()
        path = self.path.partition("?")[0]
        self.server.requests.append((path, request))
        media_type, body = providers.answer(path, json.loads(request))
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def requests(app):
    """Points the app's model clients at a server on loopback, and lists what they ask it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        server.requests = []
        url = f"http://127.0.0.1:{server.server_port}"
        app.environment |= {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": "test",
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_URL": url,  # LangChain reads this name first.
            "ANTHROPIC_API_KEY": "test",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.requests
        server.shutdown()


def carried(name):
    return (ROOT / f"tests/sdks/carried/{name}.py").read_text()


async def run(app, source, channel):
    """Returns the `repr` of the state, which has arrived unchanged, and that of the result."""
    (app.folder / "recipe.py").write_text(source)
    app.write(DRIVER)
    app.configure(lease="60s")
    for side in ("send", "receive"):
        process = app.python("app.py", side, channel, **NO_TRACING)
        await until(lambda: process.poll() is not None, 80)  # noqa: B023
        assert process.returncode == 0, app.output(process)
    [(sent, finished)] = app.notes()
    assert "weather" in sent and "Oslo" in sent
    assert "rain in Oslo" in finished and providers.ANSWER in finished
    return sent, finished


async def test_a_graph_continues_from_a_partial_state_with_claudes_reply(app, requests):
    recipe = carried("graph_state")
    sent, finished = await run(app, recipe, "acting")
    assert "'cache_read': 1024" in sent and "'ephemeral_5m_input_tokens': 188" in sent
    assert "'advice'" not in sent and providers.ANSWER not in sent
    assert f"'advice': {providers.ANSWER!r}" in finished
    assert [path for path, _ in requests] == ["/v1/messages"] * 2
    assert "rain in Oslo" in requests[-1][1]


@pytest.mark.parametrize(("blocks", "api"), [(1, "/v1/responses"), (2, "/v1/chat/completions")])
async def test_a_paused_agent_is_approved_and_continues(app, requests, blocks, api):
    recipe = carried("paused_run") + CHAT_COMPLETIONS * (blocks - 1)
    sent, finished = await run(app, recipe, "approval")
    assert "rain in Oslo" not in sent and providers.ANSWER not in sent
    assert ("'response_id': 'chatcmpl-" in sent) == (api == "/v1/chat/completions")
    assert "And a hat?" in finished
    assert [path for path, _ in requests] == [api] * 3
    assert "rain in Oslo" in requests[-1][1]


async def test_a_history_from_one_provider_continues_on_another(app, requests):
    recipe = carried("history")
    sent, finished = await run(app, recipe, "writing")
    assert "cache_read_tokens=1024" in sent and "claude" not in sent
    assert "Sum it up." in finished and "claude" in finished
    assert [path for path, _ in requests] == ["/v1/responses", "/v1/responses", "/v1/messages"]
    assert "rain in Oslo" in requests[-1][1]


@pytest.mark.parametrize("page", ["pydantic-ai", "langgraph", "openai-agents"])
async def test_the_recipe(app, mq, requests, page):
    (app.folder / "recipe.py").write_text("".join(python_blocks(f"docs/recipes/{page}.md")))
    app.configure(lease="60s")
    await app.worker(name="recipe", **NO_TRACING)
    handoff = await mq.channel("questions", str, result=str).send("Do I need a coat?")
    [wait] = await until(handoff.waits)
    assert "Oslo" in str(wait.prompt) and await handoff.signal(wait.name, True)
    assert await result(handoff) == providers.ANSWER
    said = [event.value async for event in handoff.events() if event.kind == "data"]
    assert len(said) > 1 and "".join(said).endswith(providers.ANSWER)
    assert len(requests) == 2 and "rain in Oslo" in requests[1][1]
