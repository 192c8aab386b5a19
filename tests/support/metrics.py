"""Reads the counters through the real OpenTelemetry SDK."""

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

_reader = InMemoryMetricReader()
metrics.set_meter_provider(MeterProvider(metric_readers=[_reader]))


def _totals():
    data = _reader.get_metrics_data()
    return {
        metric.name: sum(
            getattr(p, "value", 0) or getattr(p, "count", 0) for p in metric.data.data_points
        )
        for resource in (data.resource_metrics if data else ())
        for scope in resource.scope_metrics
        for metric in scope.metrics
    }


class Metrics:
    """`metrics[name]` is the growth since the test began."""

    def __init__(self):
        self._before = _totals()

    def __getitem__(self, name):
        return _totals().get(name, 0) - self._before.get(name, 0)
