"""The examples of docs/order.md and docs/limits.md do what the pages say, in a sandbox."""

from dataclasses import dataclass
from types import SimpleNamespace

from handoff_mq.testing import Sandbox
from tests.support.docs import python_blocks


@dataclass
class Message:
    conversation: str
    text: str


@dataclass
class Reply:
    text: str
    total_tokens: int


class TooManyRequests(Exception):
    seconds = 30


def run_page(page, **names):
    for block in python_blocks(page):
        exec(block, names)
    return SimpleNamespace(**names)


async def test_order(mq):
    answered = []

    async def answer(message):
        answered.append(message.text)

    page = run_page("docs/order.md", mq=mq, Message=Message, answer=answer)
    page.drafts.consumer(answer)
    with Sandbox(mq) as sandbox:
        for text in "abc":
            await page.receive(Message("one", text), "acme")
        await sandbox.drain()
        for text in "xyz":
            await page.drafts.send(Message("one", text))
        await sandbox.drain()
    assert answered == ["a", "b", "c", "z"]


async def test_limits(mq):
    replies = [Reply("42", 700), TooManyRequests()]

    async def complete(prompt):
        if isinstance(reply := replies.pop(), Exception):
            raise reply
        return reply

    names = {"Reply": Reply, "TooManyRequests": TooManyRequests}
    page = run_page("docs/limits.md", mq=mq, provider=SimpleNamespace(complete=complete), **names)
    with Sandbox(mq) as sandbox:
        handoff = await page.questions.send("Why?")
        await sandbox.drain(through_waits=True)
        assert (await handoff.result(timeout=0), (await handoff.status()).attempts) == ("42", 1)
