"""`--metrics-port`: Prometheus text and health checks, from a thread of their own."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from handoff_mq.concurrency.clock import GRACE
from handoff_mq.errors import ConfigError
from handoff_mq.processes.supervisor import Supervisor


class _Server(ThreadingHTTPServer):
    """Serves the probes from a thread, so that it answers while the loop is blocked."""

    supervisor: Supervisor
    loop: asyncio.AbstractEventLoop


class _IPv6Server(_Server):
    """The same, on an IPv6 address."""

    address_family = socket.AF_INET6


class _Handler(BaseHTTPRequestHandler):
    """Answers the health, readiness and metrics paths."""

    server: _Server

    def do_GET(self) -> None:
        from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(200, generate_latest(), CONTENT_TYPE_LATEST)
        elif path == "/healthz":  # an outage is no reason to restart us
            stuck = self.server.supervisor.worker.why_stuck()
            self._answer(503 if stuck else 200, f"{stuck or 'alive'}\n".encode())
        elif path == "/readyz":
            problem = self.server.supervisor.worker.why_stuck() or self._problem()
            self._answer(503 if problem else 200, f"{problem or 'ready'}\n".encode())
        else:
            self._answer(404, b"try /metrics, /healthz or /readyz\n")

    def _problem(self) -> str | None:
        asked = asyncio.run_coroutine_threadsafe(self.server.supervisor.problem(), self.server.loop)
        try:
            return asked.result(GRACE)
        except TimeoutError:
            asked.cancel()
            return "the event loop, the store or the broker does not answer"

    def _answer(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serving(supervisor: Supervisor, host: str, port: int) -> Iterator[None]:
    host = host.strip("[]")
    kind, shown = (_IPv6Server, f"[{host}]") if ":" in host else (_Server, host)
    try:
        server = kind((host, port), _Handler)
    except OSError as error:
        raise ConfigError(f"cannot serve metrics on {shown}:{port}: {error.strerror}") from None
    server.supervisor, server.loop = supervisor, asyncio.get_running_loop()
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
