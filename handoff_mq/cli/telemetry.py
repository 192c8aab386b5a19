"""Sets up the OpenTelemetry SDK from the `OTEL_*` variables. Unasked, nothing is exported."""

import os
from importlib.metadata import entry_points
from typing import Any

from handoff_mq.errors import ConfigError
from handoff_mq.telemetry import gauges, tracing


def set_up(role: str, *, prometheus: bool) -> None:
    """A provider that the application has set is left as it is."""
    spans, metrics = _exporters("traces"), _exporters("metrics")
    if not (spans or metrics or prometheus):
        return
    from opentelemetry.sdk.resources import Resource

    is_named = "OTEL_SERVICE_NAME" in os.environ or "service.name" in os.getenv(
        "OTEL_RESOURCE_ATTRIBUTES", ""
    )
    resource = Resource.create({} if is_named else {"service.name": f"handoff-mq-{role}"})
    if spans and not tracing.is_on():
        _export_spans(spans, resource)
    if metrics or prometheus:
        _export_metrics(metrics, resource, prometheus)


def _export_spans(exporters: list[Any], resource: Any) -> None:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace import set_tracer_provider

    provider = TracerProvider(resource=resource)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter()))
    set_tracer_provider(provider)


def _export_metrics(exporters: list[Any], resource: Any, prometheus: bool) -> None:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.metrics import set_meter_provider
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    if gauges.are_wanted():
        return  # --metrics-port then serves whatever Prometheus reader the application gave it
    made = [exporter() for exporter in exporters] + [
        PrometheusMetricReader() for _ in range(prometheus)
    ]
    readers = [m if isinstance(m, MetricReader) else PeriodicExportingMetricReader(m) for m in made]
    set_meter_provider(MeterProvider(readers, resource))


def _exporters(signal: str) -> list[Any]:
    def otlp(setting: str) -> str:
        specific = os.getenv(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}")
        return specific or os.getenv(f"OTEL_EXPORTER_OTLP_{setting}", "")

    if os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    chosen = os.getenv(variable) or ("otlp" if otlp("ENDPOINT") else "none")
    found = []
    for name in {name.strip().lower() for name in chosen.split(",")} - {"none", ""}:
        if name == "otlp":
            name = "otlp_proto_grpc" if otlp("PROTOCOL") == "grpc" else "otlp_proto_http"
        points = list(entry_points(group=f"opentelemetry_{signal}_exporter", name=name))
        if not points:
            raise ConfigError(
                f"{variable} asks for {name}, which is not installed; "
                "handoff-mq[otlp] has OTLP over HTTP"
            )
        found.append(points[0].load())
    return found
