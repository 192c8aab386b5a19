"""The demo's agents, and the email provider that they call.

The agents note what they really do in files, which the stories then check.
"""

import asyncio
import json
import threading
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from handoff_mq.context.context import Context, SyncContext
from handoff_mq.errors import SerializationError
from handoff_mq.mq import HandoffMQ
from handoff_mq.worker.sink_runner import SinkDelivery

ROWS, HANDOFF_ROW, BATCH, PAUSE_ROW = 50_000, 32_000, 1000, 41_000
QUESTIONS, PAUSE_TOPIC = (20, 3), "tides/9/1"


@dataclass(frozen=True)
class RowError:
    """A row that the migration agent could not move."""

    row: int
    column: str
    message: str


@dataclass
class Migration:
    """The state of a long job, which is checkpointed as it goes."""

    next_row: int = 0
    new_ids: list[int] = field(default_factory=list)
    errors: list[RowError] = field(default_factory=list)

    def migrate_batch(self) -> None:
        for row in range(self.next_row, self.next_row + BATCH):
            self.new_ids.append(new_id(row))
            if row < HANDOFF_ROW and row % 151 == 0:
                self.errors.append(RowError(row, "email", f"user{row}@ has no domain"))
        self.next_row += BATCH


def new_id(row: int) -> int:
    return (row + 2) * 2_654_435_761


@dataclass
class Task:
    """A plan, whose tasks may share the tasks that they need."""

    name: str
    needs: list["Task"] = field(default_factory=list)


@dataclass
class Decision:
    """A person's answer to a refund."""

    approved: bool


class Agents:
    """The demo's application: its channels, handlers and sink."""

    def __init__(self, mq: HandoffMQ, folder: Path) -> None:
        self.mq = mq
        self._folder = folder
        self.migration = mq.channel("migration", Migration, result=Migration)
        self.research = mq.channel("research", str)
        self.checkout = mq.channel("checkout", str)
        self.planning = mq.channel("planning", Task, result=Task)
        self.billing = mq.channel("billing", dict[str, int], result=int)
        self.questions = mq.channel("questions", str, result=int)
        self.refunds = mq.channel("refunds", int, result=str)
        self.questions.consumer(concurrency=2)(self._answer)
        self.refunds.consumer(self._refund)
        self.migration.consumer(self._finish_migration)
        self.research.consumer(lambda report: self.note("reviewed", report))
        self.checkout.consumer(lambda quote: self.note("charged", quote))
        self.planning.consumer(backoff=0)(self._extend_plan)
        self.billing.consumer(lambda invoice: sum(invoice.values()))
        self.write_report = self.research.publisher(key=lambda topic: topic)(self._write_report)
        self.email = mq.sink("email", int, backoff="100ms")(self._send_email)
        self.email.reconcile(lambda port, delivery: has_sent(port, "GET", delivery.key))

    def note(self, book: str, entry: Any) -> None:
        with (self._folder / f"{book}.jsonl").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def notes(self, book: str) -> list[Any]:
        path = self._folder / f"{book}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def _finish_migration(self, state: Migration, ctx: SyncContext) -> Migration:
        self.note("resumed", state.next_row)
        while state.next_row < ROWS:
            if state.next_row == PAUSE_ROW and ctx.attempt == 1:
                self.note("paused", state.next_row)
                time.sleep(60)  # until it is killed
            self.note("batches", state.next_row)
            state.migrate_batch()
            ctx.checkpoint(state)
        return state

    def _write_report(self, topic: str) -> str:
        self.note("researched", topic)
        return f"a costly report on {topic}"

    def _send_email(self, provider_port: int, delivery: SinkDelivery) -> None:
        has_sent(provider_port, "POST", delivery.key)
        if delivery.attempt == 1:
            self.note("accepted", delivery.key)
            time.sleep(60)  # until it is killed

    def _extend_plan(self, plan: Task, ctx: SyncContext) -> Task:
        if ctx.attempt == 1:
            plan.needs.append(Task("test"))
            ctx.checkpoint(plan)
            plan.needs[0].needs.append(plan)
            try:
                ctx.checkpoint(plan)
            except SerializationError as error:
                self.note("refused", error.path)
                raise
        return plan

    async def _answer(self, topic: str, ctx: Context) -> int:
        await ctx.step("think", self.note, "thoughts", topic)
        self.note("thought", topic)
        if topic == PAUSE_TOPIC and ctx.attempt == 1:
            self.note("pondering", topic)
            await asyncio.sleep(60)  # until it is killed
        if (depth := topic.count("/")) == len(QUESTIONS):
            return 1
        questions = [f"{topic}/{number}" for number in range(QUESTIONS[depth])]
        return sum(await ctx.ask_all("questions", self.questions, questions))

    def _refund(self, cents: int, ctx: SyncContext) -> str:
        ctx.step("review", self.note, "reviewed refund", cents)
        prompt = f"Refund {cents / 100:.2f}?"
        if not ctx.wait("approval", Decision, timeout="3d", prompt=prompt).approved:
            return "declined"
        ctx.step("pay", self.note, "refunded", cents, repeat=False)
        return "refunded"


class Provider(ThreadingHTTPServer):
    """Stands for an email provider, as a real HTTP server on loopback.

    It sends whatever is posted to it, repeats included, and can be asked what it has sent.
    """

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.sent: list[str] = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    """A POST sends, and a GET asks whether something was sent."""

    server: Provider

    def do_POST(self) -> None:
        self.server.sent.append(self.path[1:])
        self.do_GET()

    def do_GET(self) -> None:
        self.send_response_only(200 if self.path[1:] in self.server.sent else 404)
        self.end_headers()


def has_sent(port: int, method: str, key: str) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request(method, f"/{key}")
        return connection.getresponse().status == 200
    finally:
        connection.close()
