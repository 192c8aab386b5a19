"""Logfire and Prometheus, with real processes on real servers. Nothing leaves the machine."""

import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from integration.servers.process import free_port
from tests.support.waiting import failure, result, until

pytestmark = [pytest.mark.new_interpreters, pytest.mark.stores("redis")]

LOGFIRE = """
    import logfire
    from opentelemetry import baggage, context
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import SpanProcessor

    class Spans(SpanProcessor):
        def on_end(self, span):
            note([span.name, span.context.trace_id, span.attributes.get("error.type")], "spans")

    logfire.configure(
        send_to_logfire=False,
        console=False,
        distributed_tracing=True,
        additional_span_processors=[Spans()],
        metrics=logfire.MetricsOptions(additional_readers=[reader := InMemoryMetricReader()]),
    )
    work = mq.channel("work")

    @work.consumer(backoff=0)
    def handle(state, ctx):
        if ctx.attempt == 1:
            raise ValueError
        return baggage.get_baggage("tenant")

    @mq.channel("metrics").consumer
    def metrics(state):
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [metric.name for scope in scopes for metric in scope.metrics]

    if __name__ == "__main__":
        context.attach(baggage.set_baggage("tenant", "a"))
        work.send_sync(0, key="k")
"""


def scrape(port, host="127.0.0.1"):
    with urllib.request.urlopen(f"http://{host}:{port}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    samples = [sample for family in families for sample in family.samples]
    assert len({(s.name, *sorted(s.labels.items())) for s in samples}) == len(samples)
    assert len({family.name for family in families}) == len(families)
    return samples


async def test_logfire_gets_spans_and_metrics_and_is_not_replaced(app, mq):
    async def has_metrics(*names):
        return set(names) <= set(await result(await metrics.send(0)))

    app.write(LOGFIRE)
    metrics = mq.channel("metrics")
    assert await app.exit_code(app.python("app.py")) == 0
    worker = await app.worker(OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="console")
    assert await result(mq.channel("work").handoff("k")) == "a"
    await until(lambda: has_metrics("handoff_completed_count", "messaging.process.duration"))
    await until(lambda: has_metrics("handoff_inbox_depth"))
    worker.terminate()
    assert await app.exit_code(worker) == 0
    spans = [span for span in app.notes("spans") if span[0].endswith(" work")]
    assert {(name, error) for name, _, error in spans} == {
        ("create work", None),
        ("send work", None),
        ("process work", "ValueError"),
        ("process work", None),
    }
    assert len({trace_id for _, trace_id, _ in spans}) == 1
    assert "Overriding" not in app.output(worker)


async def test_an_application_that_chose_the_no_op_providers_keeps_them(app, mq):
    app.write("""
        from opentelemetry import metrics, trace
        trace.set_tracer_provider(trace.NoOpTracerProvider())
        metrics.set_meter_provider(metrics.NoOpMeterProvider())
        mq.channel("c").consumer(lambda state: trace.get_current_span().is_recording())
    """)
    worker = await app.worker(OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="console")
    assert await result(await mq.channel("c").send(0)) is False
    assert "Overriding" not in app.output(worker)


@pytest.mark.parametrize("own_port", ["none", "the same", "another"])
async def test_the_prometheus_exporter_and_the_metrics_port_give_each_series_once(app, own_port):
    app.write('mq.channel("c").consumer(lambda state: None)')
    ports = [str(free_port()) for _ in range(2 if own_port == "another" else 1)]
    variables = {} if own_port == "none" else {"OTEL_EXPORTER_PROMETHEUS_PORT": ports[-1]}
    variables |= {"OTEL_METRICS_EXPORTER": "prometheus"}
    await app.worker(
        "--metrics-port", ports[0], OTEL_EXPORTER_PROMETHEUS_HOST="127.0.0.1", **variables
    )
    for port in ports:
        assert "handoff_started_count_total" in {sample.name for sample in scrape(port)}


async def test_a_taken_port_of_the_prometheus_exporter_is_named_in_one_line(app):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        relay = app.start(
            "relay",
            OTEL_METRICS_EXPORTER="prometheus",
            OTEL_EXPORTER_PROMETHEUS_HOST="127.0.0.1",
            OTEL_EXPORTER_PROMETHEUS_PORT=str(taken.getsockname()[1]),
        )
        assert await app.exit_code(relay) == 2
    [line] = app.output(relay).splitlines()
    assert "OTEL_METRICS_EXPORTER" in line


@pytest.mark.parametrize("host", ["::1", "[::1]"])
async def test_metrics_are_served_on_ipv6(app, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    app.write('mq.channel("c").consumer(lambda state: None)')
    await app.worker("--metrics-host", host, "--metrics-port", port := str(free_port()))
    assert "handoff_started_count_total" in {sample.name for sample in scrape(port, "[::1]")}


async def test_the_duration_of_a_failed_attempt_has_its_error_type(app, mq):
    def attempts():
        name = "messaging_process_duration_seconds_count"
        return {s.labels.get("error_type", ""): s.value for s in scrape(port) if s.name == name}

    app.write("""
        mq.channel("c").consumer(max_attempts=1)(lambda state: 1 / state)

        @mq.channel("slow").consumer(max_attempts=1, timeout="50ms")
        async def slow(state):
            await asyncio.Future()
    """)
    await app.worker("--metrics-port", port := str(free_port()))
    channel = mq.channel("c")
    await result(await channel.send(1))
    await failure(await channel.send(0))
    await failure(await mq.channel("slow").send(0))
    await until(lambda: attempts() == {"": 1, "ZeroDivisionError": 1, "timeout": 1})


async def test_a_message_that_the_broker_did_not_confirm_has_its_error_type(app, mq):
    def sent():
        name = "messaging_client_sent_messages_total"
        return {s.labels.get("error_type", ""): s.value for s in scrape(port) if s.name == name}

    app.write("""
        from handoff_mq.brokers.port import Published
        from handoff_mq.brokers.rabbitmq import RabbitTransport

        async def fail_once(self, messages, publish=RabbitTransport.publish):
            return [Published.FAILED] if first_time() else await publish(self, messages)

        RabbitTransport.publish = fail_once
        mq.channel("c").consumer(lambda state: None)
    """)
    await app.worker("--metrics-port", port := str(free_port()))
    await result(await mq.channel("c").send(0))
    await until(lambda: sent() == {"": 1, "not_confirmed": 1})
