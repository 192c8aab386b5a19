"""The support agent of `tests/frameworks/`, as the samples hold it for each framework.

The samples have its model's replies and its tools' values. So they need its tools' names and its
script to stay as they are.
"""

import importlib

from tests.frameworks.provider import World
from tests.released.shop import Book

FRAMEWORKS = ("pydantic_ai", "langgraph", "openai_agents")


def support_desks(mq, folder, framework):
    """Two channels, of which the second streams. Each books its calls under its own name."""
    module = importlib.import_module(f"tests.frameworks.with_{framework}")

    def desk(name, stream):
        async def pay(what):
            Book(folder).write(name, what)

        channel = mq.channel(name, str)
        channel.consumer(max_attempts=1)(module.support(World(on_call=pay), stream))
        return channel

    return desk(framework, False), desk(f"{framework}_streamed", True)
