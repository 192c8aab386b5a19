"""Uses the application of `workers/` as a client would."""

import asyncio
import json

import httpx

from tests.support.waiting import until


async def until_it_answers(url):
    async def answers():
        try:
            async with httpx.AsyncClient(trust_env=False) as client:
                return (await client.get(url)).is_success
        except httpx.TransportError:
            return False

    await until(answers)


async def get_a_refund(url):
    """Returns the text that was streamed."""
    await until_it_answers(url)
    async with httpx.AsyncClient(base_url=url, timeout=45, trust_env=False) as client:
        opened = await client.post("/tickets", json={"email": "ada@example.com", "message": "Help"})
        ticket = f"/tickets/{opened.json()['id']}"
        events = asyncio.create_task(client.get(f"{ticket}/events"))

        async def approvals():
            return (await client.get(f"{ticket}/approvals")).json()

        [wait] = await until(approvals)
        assert wait["prompt"] == {"tool": "refund", "arguments": {"order": "7", "cents": 4000}}
        for status in (204, 409):
            answer = {"name": wait["name"], "approved": status == 204}
            assert (await client.post(f"{ticket}/approvals", json=answer)).status_code == status
        assert (await client.get("/tickets/unknown/events")).status_code == 404
        lines = (await events).text.splitlines()
    *said, end = [json.loads(line[6:])["value"] for line in lines if line.startswith("data: ")]
    assert end == "completed"
    return "".join(said)
