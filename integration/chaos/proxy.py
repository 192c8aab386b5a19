"""A loopback TCP proxy in front of one of our own servers, which can cut, stall or lose a reply."""

import asyncio
from contextlib import suppress

from integration.servers.process import free_port


class Proxy:
    def __init__(self, server):
        self._target, self._port = server.port, free_port()
        self.url = server.url.replace(f":{server.port}", f":{self._port}")
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.loses_replies = False
        """Requests still arrive, and commit."""
        self._writers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def move_to(self, server):
        """The connections that are open stay where they are."""
        self._target = server.port

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, client_reader, client):
        pair = {client}
        with suppress(OSError, asyncio.CancelledError):  # which the streams of 3.11 would log
            server_reader, server = await asyncio.open_connection("127.0.0.1", self._target)
            pair.add(server)
            self._writers |= pair
            await asyncio.gather(
                self._pump(client_reader, server, False), self._pump(server_reader, client, True)
            )
        self._writers -= pair
        for writer in pair:
            writer.close()

    async def _pump(self, reader, writer, is_reply):
        while data := await reader.read(1 << 16):
            await self.flowing.wait()
            if writer.is_closing() or (is_reply and self.loses_replies):
                raise ConnectionAbortedError
            writer.write(data)
            await writer.drain()
        writer.close()
