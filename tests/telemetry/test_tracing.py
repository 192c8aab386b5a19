import json
import urllib.request

import pytest

from integration.servers.process import free_port
from tests.support.provider import Provider
from tests.support.waiting import result, until

pytestmark = pytest.mark.new_interpreters  # where OpenTelemetry is not imported already
TRACED = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": "50"}
APP = """
    first, second = mq.channel("first"), mq.channel("second")
    second.consumer(lambda state: None)

    @first.consumer(backoff=0)
    async def handle(state, ctx):
        await ctx.step("reserve", lambda: state)
        if ctx.attempt == 1:
            raise ValueError(state)
        ctx.send_on_complete(second, state, key="classified key")

    if __name__ == "__main__":
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        first.publisher(key=lambda: "k")(lambda: "classified state")()
"""


def spans(output):
    decoder = json.JSONDecoder()
    starts = [at for at in range(len(output)) if output.startswith('{\n    "name"', at)]
    return [decoder.raw_decode(output, at)[0] for at in starts]


async def test_one_trace_runs_through_three_processes(app, mq):
    app.write(APP)
    relay, worker = app.start("relay", **TRACED), await app.worker("--no-relay", **TRACED)
    sender = app.python("app.py")
    await result(mq.channel("second").handoff("classified key"))
    await until(lambda: "relay ready" in app.output(relay))
    relay.terminate(), worker.terminate()
    outputs = [app.output(p) for p in (sender, relay, worker) if await app.exit_code(p) == 0]
    assert "classified" not in "".join(outputs)
    by_process = [spans(output) for output in outputs]
    by_id = {span["context"]["span_id"]: span for found in by_process for span in found}
    assert len({span["context"]["trace_id"] for span in by_id.values()}) == 1

    def edges(found):
        return {
            (by_id.get(s["parent_id"], {}).get("name"), s["name"], s["kind"][9:]) for s in found
        }

    assert [edges(found) for found in by_process] == [
        {(None, "publisher first", "INTERNAL"), ("publisher first", "create first", "PRODUCER")},
        {("create first", "send first", "CLIENT"), ("create second", "send second", "CLIENT")},
        {
            ("create first", "process first", "CONSUMER"),
            ("process first", "verify", "INTERNAL"),
            ("process first", "step reserve", "INTERNAL"),
            ("process first", "create second", "PRODUCER"),
            ("create second", "process second", "CONSUMER"),
            ("process second", "verify", "INTERNAL"),
        },
    ]
    attempts = [span["attributes"] for span in by_process[2] if span["name"] == "process first"]
    assert {attempt.get("error.type") for attempt in attempts} == {"ValueError", None}
    assert attempts[0]["messaging.destination.name"] == "first"


@pytest.mark.parametrize("is_asked", [False, True])
async def test_otlp_is_exported_only_when_asked(app, mq, is_asked):
    app.write("""
        from opentelemetry import trace
        mq.channel("c").consumer(lambda state: trace.get_current_span().is_recording())
    """)
    with Provider() as collector:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_SDK_DISABLED": str(not is_asked),
        }
        worker = await app.worker(**variables)
        assert await result(await mq.channel("c").send(0)) is is_asked
        worker.terminate()
        await app.exit_code(worker)
    assert len(collector.keys) == 2 * is_asked  # the spans, and the metrics


async def test_the_metrics_port_serves_counts_and_health(app, mq):
    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
            return response.read().decode()

    app.write('mq.channel("c").consumer(lambda state: None)')
    await app.worker("--metrics-port", port := str(free_port()))
    assert (get("/healthz"), get("/readyz")) == ("alive\n", "ready\n")
    await result(await mq.channel("c").send(0))
    counts = [line for line in get("/metrics").splitlines() if 'channel="c"' in line]
    values = {line.partition("{")[0]: line.split()[-1] for line in counts}
    assert values["handoff_started_count_total"] == "1.0"
    assert values["state_checksum_mismatch_count_total"] == "0.0"
    taken = await app.command("relay", "--metrics-port", port)
    assert taken.returncode == 1 and "cannot serve metrics" in taken.stderr


async def test_a_trace_continues_across_a_wait(app, mq):
    app.write("""
        parents, kids = mq.channel("parents"), mq.channel("kids")
        kids.consumer(lambda state, ctx: ctx.sleep("work", "400ms"))
        parents.consumer(lambda state, ctx: ctx.ask("help", kids, state))

        if __name__ == "__main__":
            from opentelemetry import trace
            from opentelemetry.sdk.trace import TracerProvider

            trace.set_tracer_provider(TracerProvider())
            parents.send_sync(0, key="k")
    """)
    worker = await app.worker(**TRACED)
    app.python("app.py")
    await result(mq.channel("parents").handoff("k"))
    worker.terminate()
    await app.exit_code(worker)
    found = spans(app.output(worker))
    names = [span["name"] for span in found]
    assert [names.count(name) for name in ("process parents", "wait help")] == [2, 2]
    assert "process kids" in names
    assert len({span["context"]["trace_id"] for span in found}) == 1
    assert {span["status"]["status_code"] for span in found} == {"UNSET"}
