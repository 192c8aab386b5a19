"""From a wheel, outside the checkout and with each extra alone, the README's agents work."""

import os
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from textwrap import dedent, indent

import pytest

from tests.support.docs import ROOT, python_blocks

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
USES = {
    "console": "assert callable(mq.console())",
    "langgraph": """
        from langgraph.graph import START, StateGraph
        from handoff_mq.integrations import langgraph
        graph = StateGraph(dict).add_node("add", lambda state: {"n": state["n"] + 1})
        assert await langgraph.run(graph.add_edge(START, "add").compile(), {"n": 1}) == {"n": 2}
    """,
    "openai-agents": """
        from agents import Agent, Model, ModelResponse, Usage, set_tracing_disabled
        from openai.types.responses import ResponseOutputMessage, ResponseOutputText
        from handoff_mq.integrations import openai_agents
        class Scripted(Model):
            stream_response = None
            async def get_response(self, *_, **__):
                text = ResponseOutputText(type="output_text", text="Hello.", annotations=[])
                said = {"role": "assistant", "status": "completed", "type": "message", "id": "m"}
                return ModelResponse([ResponseOutputMessage(content=[text], **said)], Usage(), None)
        set_tracing_disabled(True)
        run = await openai_agents.run(Agent("a", model=Scripted()), "Hi.")
        assert run.final_output == "Hello."
    """,
    "pandas": """
        import pandas
        frame = pandas.DataFrame({"name": ["a"], "n": [1]})
        assert frame.equals(await ctx.step("frame", frame.copy))
    """,
    "pydantic-ai": """
        from pydantic_ai import Agent
        from handoff_mq.integrations.pydantic_ai import Durable
        assert "success" in (await Agent("test", capabilities=[Durable()]).run("Hi.")).output
    """,
    "speed": "import asyncio; assert 'uvloop' in repr(type(asyncio.get_running_loop()))",
    "sse": """
        from handoff_mq.integrations.sse import EventStream
        assert EventStream(refunds.handoff("k")).media_type == "text/event-stream"
    """,
}
"""What a handler does with the extra. The others are used by way of settings."""
CALLER = """
from example import extra, refunds

handoff = refunds.send_sync("order 7", key="k")
assert handoff.signal_sync("approval", True)
assert handoff.result_sync(timeout=100) == "refunded"
extra.send_sync(None).result_sync(timeout=100)
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "uv", "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def collector():
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            paths.append(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()


def settings_for(extra, request, folder):
    if extra == "postgres":
        return {"STORE": request.getfixturevalue("postgres_server").url}
    if extra == "s3":
        broker = request.getfixturevalue("rabbit").url
        return {"BROKER": broker, "SERVICE": "desk", "TRANSIT": f"file://{folder}/transit"}
    return {"ENCRYPTION_KEYS": "a key that is long enough"} if extra == "encryption" else {}


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_main_job_runs(extra, wheel, collector, request, tmp_path, namespace):
    uv, programs = (sys.executable, "-m", "uv"), tmp_path / "venv/bin"
    run(*uv, "venv", "--python", sys.executable, programs.parent)
    pinned = ("--constraint", ROOT / "requirements-dev.txt")
    run(*uv, "pip", "install", "--python", programs / "python", *pinned, f"{wheel}[{extra}]")
    (tmp_path / "example.py").write_text(
        f"{python_blocks('README.md')[0]}\nextra = mq.channel('extra')\n"
        f"@extra.consumer(max_attempts=1)\nasync def use(state, ctx):\n"
        + indent(dedent(USES.get(extra, "pass")), "    ")
    )
    settings = settings_for(extra, request, tmp_path) | {"NAMESPACE": namespace}
    environment = {
        "PATH": os.environ["PATH"],
        **{f"HANDOFF_MQ_{k}": v for k, v in settings.items()},
    }
    address, exported = collector
    if extra == "otlp":
        environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = address
    command = [programs / "handoff-mq", "worker", "example:mq", *["--reload"] * (extra == "reload")]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as worker:
        try:
            run(programs / "python", "-c", CALLER, cwd=tmp_path, env=environment)
        finally:
            worker.terminate()
    assert worker.returncode == 0
    assert ("/v1/traces" in exported) == (extra == "otlp")
