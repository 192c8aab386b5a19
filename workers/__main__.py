"""`python -m workers [PORT]`: the API, the agent and the email provider in one process."""

import asyncio
import os
import sys
import threading
from http.server import HTTPServer

import uvicorn

from workers import agent, api, mail_provider


async def main(port: int) -> None:
    provider = HTTPServer(("127.0.0.1", 0), mail_provider.Handler)
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    os.environ.setdefault("MAIL_URL", f"http://127.0.0.1:{provider.server_port}/")
    config = uvicorn.Config(api.app, port=port, access_log=False, timeout_graceful_shutdown=1)
    async with agent.mq.running():
        await uvicorn.Server(config).serve()


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8000))
