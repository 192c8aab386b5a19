"""The recipes for agent frameworks, each across two processes."""

import pytest

from tests.support.docs import python_blocks
from tests.support.waiting import until

pytestmark = pytest.mark.new_interpreters
NO_TRACING = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}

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


@pytest.mark.parametrize(
    ("page", "channel"),
    [("langgraph", "acting"), ("pydantic-ai", "writing"), ("openai-agents", "approval")],
)
async def test_a_run_crosses_unchanged_and_continues(app, page, channel):
    (app.folder / "recipe.py").write_text(python_blocks(f"docs/recipes/{page}.md")[0])
    app.write(DRIVER)
    app.configure(lease="60s")
    for side in ("send", "receive"):
        process = app.python("app.py", side, channel, **NO_TRACING)
        await until(lambda: process.poll() is not None, 80)  # noqa: B023
        assert process.returncode == 0, app.output(process)
    [(sent, finished)] = app.notes()
    assert "weather" in sent and "city" in sent and "Yes." not in sent
    assert "rain in" in finished and "Yes." in finished
