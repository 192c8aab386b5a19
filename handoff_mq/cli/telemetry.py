"""What a worker or a relay tells the outside about itself.

The OpenTelemetry SDK is set up from the `OTEL_*` variables, and exports nothing unless they ask.
`--metrics-port` serves Prometheus text and health checks.
"""

import asyncio
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points
from typing import Any

from handoff_mq.concurrency.clock import GRACE
from handoff_mq.errors import ConfigError
from handoff_mq.processes.supervisor import Supervisor
from handoff_mq.telemetry import providers


def set_up(role: str, *, prometheus: bool, port: int | None = None) -> None:
    """Set up the SDK's providers, except any that the application has set itself.

    `prometheus` asks for a Prometheus reader, whose series the caller will serve on `port`.
    """
    spans, metrics = _exporters("traces"), _exporters("metrics")
    if not (spans or metrics or prometheus):
        return
    from opentelemetry.metrics import NoOpMeterProvider, get_meter_provider
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.trace import ProxyTracerProvider, get_tracer_provider

    attributes = os.getenv("OTEL_RESOURCE_ATTRIBUTES", "")
    is_named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in attributes
    resource = Resource.create({} if is_named else {"service.name": f"handoff-mq-{role}"})
    if spans and isinstance(get_tracer_provider(), ProxyTracerProvider):
        _export_spans(spans, resource)
    # With the application's provider, --metrics-port serves whatever Prometheus reader that has.
    is_set = providers.has_metrics() or isinstance(get_meter_provider(), NoOpMeterProvider)
    if (metrics or prometheus) and not is_set:
        _export_metrics(metrics, resource, prometheus, port)


def _export_spans(exporters: dict[str, Any], resource: Any) -> None:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace import set_tracer_provider

    provider = TracerProvider(resource=resource)
    for exporter in exporters.values():
        provider.add_span_processor(BatchSpanProcessor(exporter()))
    set_tracer_provider(provider)


def _export_metrics(
    exporters: dict[str, Any], resource: Any, prometheus: bool, port: int | None
) -> None:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.metrics import set_meter_provider
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    # Each Prometheus reader adds every series to one registry, so there must be only one. The
    # exporter's reader also opens a port of its own, which it keeps only if it was given one.
    own_port = os.getenv("OTEL_EXPORTER_PROMETHEUS_PORT")
    if prometheus and ("prometheus" not in exporters or own_port in (None, "", str(port))):
        exporters = exporters | {"prometheus": PrometheusMetricReader}
    try:
        made = [exporter() for exporter in exporters.values()]
    except OSError as error:
        raise ConfigError(f"cannot start what OTEL_METRICS_EXPORTER asks for: {error}") from None
    readers = [m if isinstance(m, MetricReader) else PeriodicExportingMetricReader(m) for m in made]
    set_meter_provider(MeterProvider(readers, resource))


def _exporters(signal: str) -> dict[str, Any]:
    """The classes of the exporters that the environment asks for, by name."""

    def otlp(setting: str) -> str:
        specific = os.getenv(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}")
        return specific or os.getenv(f"OTEL_EXPORTER_OTLP_{setting}", "")

    if os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return {}
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    chosen = os.getenv(variable) or ("otlp" if otlp("ENDPOINT") else "none")
    found = {}
    for name in {name.strip().lower() for name in chosen.split(",")} - {"none", ""}:
        if name == "otlp":
            name = "otlp_proto_grpc" if otlp("PROTOCOL") == "grpc" else "otlp_proto_http"
        points = list(entry_points(group=f"opentelemetry_{signal}_exporter", name=name))
        if not points:
            hint = "handoff-mq[otlp] has OTLP over HTTP"
            raise ConfigError(f"{variable} asks for {name}, which is not installed; {hint}")
        found[name] = points[0].load()
    return found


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
def serving_probes(supervisor: Supervisor, host: str, port: int) -> Iterator[None]:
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
