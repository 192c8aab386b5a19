"""Takes a graph from wherever its checkpoints have it to its end, through its interrupts."""

import asyncio
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import cbor2
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph._internal._constants import (
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_STREAM,
    INTERRUPT,
    NULL_TASK_ID,
)
from langgraph.errors import GraphRecursionError, is_invalid_resume
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel.main import _coerce_context
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime
from langgraph.types import Command, Interrupt, StateSnapshot

from handoff_mq.concurrency.clock import GLANCE
from handoff_mq.concurrency.tasks import poll_pauses
from handoff_mq.errors import ConfigError, HandoffError
from handoff_mq.integrations.langgraph.callbacks import NodeCallbacks, following
from handoff_mq.integrations.langgraph.context import RunContext
from handoff_mq.integrations.langgraph.models import ModelCalls, UsageReporter
from handoff_mq.integrations.langgraph.nodes import Nodes
from handoff_mq.integrations.langgraph.thread import Graph, Thread
from handoff_mq.integrations.runs import Run
from handoff_mq.records import cbor
from handoff_mq.state.exceptions import restore_exception, store_exception
from handoff_mq.store.leases import outliving

log = logging.getLogger("handoff_mq")

NO_BREAKPOINTS = "the graph stops at a breakpoint, which no signal can end; use interrupt()"
_MISFIT = object()
"""The answer does not fit the question, which is then asked again."""

Questions = Sequence[Interrupt[Any]]


class GraphRun:
    """One call of `run` in a handler."""

    def __init__(
        self,
        run: Run,
        graph: Graph,
        thread_id: object,
        config: RunnableConfig | None,
        stream: bool,
        options: dict[str, Any],
    ) -> None:
        self._run = run
        self._thread = Thread(run, graph, thread_id)
        self._graph, self._log = self._thread.graph, self._thread.log
        context = _coerce_context(graph.context_schema, options.get("context"))
        self._models, self._usage = (
            ModelCalls(run),
            UsageReporter(self._thread, graph.config, config),
        )
        watched = RunContext(context, self._thread, run)
        self._nodes = Nodes(run, self._thread, watched, self._models, self._usage)
        callbacks = NodeCallbacks(self._nodes)
        hooks: list[Any] = [self._models, callbacks, self._usage]
        ids = {"thread_id": "run" if thread_id is None else thread_id, "checkpoint_ns": ""}
        # As a subgraph does, the graph then takes our writer, which knows the node that calls it.
        writer = {
            CONFIG_KEY_STREAM: StreamProtocol(lambda _: None, set()),
            CONFIG_KEY_RUNTIME: Runtime(store=graph.store, stream_writer=callbacks.say),
        }
        self._config = merge_configs(config, {"configurable": ids | writer, "callbacks": hooks})
        self._starts_at = self._config["configurable"].pop("checkpoint_id", None)
        self._options: dict[str, Any] = options | {
            "stream_mode": ["values", "updates", *["messages"] * stream],
            "output_keys": options.get("output_keys") or graph.output_channels,
            "context": context,
            "durability": "sync",
            "subgraphs": True,
        }
        self._output: Any = None

    async def outcome(self, input: Any) -> Any:
        """Runs the graph to its end. A replay ends the same way, whatever became of the thread."""
        steps, name = self._run.attempt.steps, f"{self._run.name}/error"
        self._nodes.context.restore()
        self._usage.restore()
        if entry := steps.progress.records.next_for(name):
            error = restore_exception(entry.error or b"", steps.progress.route.state.versions)
            steps.setbacks.receive(steps.origin().branch, entry, error)
            raise error
        if stored := self._log.saved("run").get("output"):
            output = self._thread.values.unpack(cbor.loads(stored))
        else:
            try:
                output = await self._with_hooks(input)
            except Exception as error:
                await self._record_error(name, error)
                raise
            await self._save("output", self._thread.values.pack(output, "the graph's output"))
        await self._run.step("end", _nothing)  # so that runs which race end in the same order
        return output

    async def _record_error(self, name: str, error: Exception) -> None:
        """Records the run's error. Like a step's, it stands only if the handler goes on."""
        steps = self._run.attempt.steps
        if isinstance(error, HandoffError) or steps.progress.interruption:
            return
        with suppress(HandoffError):
            steps.progress.require_active()
            route = steps.progress.route
            stored = store_exception(error, route.state.versions, route.name)
            entry = steps.progress.recorder.entry(name, error=stored, is_loose=True)
            await outliving(steps.progress.recorder.write(entry))
            steps.setbacks.receive(steps.origin().branch, entry, error)

    async def _with_hooks(self, input: Any) -> Any:
        outer = following.set(self._nodes)
        try:
            with self._run.postponing(), self._run.resuming():
                return await self._within_its_limit(input)
        except Exception:
            await self._wind_up()
            raise
        finally:
            self._models.release_all()
            following.reset(outer)

    async def _wind_up(self) -> None:
        """After a failure, lets the calls under way be recorded, unless one is in a wait."""
        steps, pauses = self._run.attempt.steps, poll_pauses(GLANCE)
        while self._nodes.under_way and not any(step.call.is_wait for step in steps.open.all()):
            await asyncio.sleep(next(pauses))
        with suppress(HandoffError):
            for node in set(self._nodes.tries.values()):
                node.forget()
            await self._log.written()

    async def _within_its_limit(self, input: Any) -> Any:
        """Records a `GraphRecursionError`, as LangGraph gives a replay the whole limit anew."""
        limit = merge_configs(self._graph.config, self._config).get("recursion_limit", "default")
        name = f"recursion-limit-{limit}"

        async def give_up() -> str:
            return f"the graph has reached its recursion_limit ({limit}); raise it, and replay"

        if any(entry.step == f"{self._run.name}/{name}" for entry in self._run.attempt.entries):
            raise GraphRecursionError(await self._run.step(name, give_up))
        try:
            return await self._through_interrupts(input)
        except GraphRecursionError:
            await self._run.step(name, give_up)
            raise

    async def _through_interrupts(self, input: Any) -> Any:
        questions = await (self._resume() if await self._thread.has_begun() else self._begin(input))
        while questions:
            answers = dict(await asyncio.gather(*map(self._answer, questions)))
            if await self._thread.has_begun():
                self._starts_at = None
            else:
                await self._require_start()
            self._thread.counts.forget()
            await self._save("answered", list(answers))
            questions = await self._go_on(Command(resume=answers))
        if (await self._graph.aget_state(self._thread.config)).next:
            raise ConfigError(NO_BREAKPOINTS)
        return self._output

    async def _begin(self, input: Any) -> Questions:
        if not self._thread.is_own or not (input is None or isinstance(input, Command)):
            return await self._go_on(input)
        # This input goes on with the thread's open tasks, and makes no checkpoint of its own.
        state = await self._state()
        await self._thread.require_nodes(state)
        if (stored := self._log.saved("run").get("start")) is None:
            await self._save("start", await self._position())
            return await self._go_on(_by_id(input, state.interrupts))
        await self._require_start()
        _, updates, asked = cbor.loads(stored)
        given = input or Command()
        is_to_update = (given.update or given.goto) and (await self._position())[1] == updates
        questions = await self._go_on(
            dataclasses.replace(given, resume=None) if is_to_update else None
        )
        if given.resume is None or not (left := [one for one in questions if one.id in asked]):
            return questions
        return await self._go_on(_by_id(Command(resume=given.resume), left))

    async def _position(self) -> list[Any]:
        """The checkpoint, how many updates it has been given, and its open questions."""
        saved, state = await self._thread.read(self._starts_at), await self._state()
        writes = (saved and saved.pending_writes) or ()
        updates = sum(task == NULL_TASK_ID for task, _, _ in writes)
        return [saved and saved.checkpoint["id"], updates, [one.id for one in state.interrupts]]

    async def _require_start(self) -> None:
        if cbor.loads(self._log.saved("run")["start"])[0] != (await self._position())[0]:
            self._thread.moved_on()

    async def _resume(self) -> Questions:
        """Goes on from the last checkpoint, and returns the questions that are then open.

        A checkpoint may still show a question whose answer a node has taken. Given again, that
        answer would go to the node's next question. So the graph must first ask anew.
        """
        self._starts_at = None
        await self._thread.require_nodes(state := await self._state())
        answered = cbor.loads(self._log.saved("run").get("answered", cbor2.dumps([])))
        open_tasks = [task for task in state.tasks if task.name in state.next]
        only_waits = state.interrupts and all(task.interrupts for task in open_tasks)
        if only_waits and not any(question.id in answered for question in state.interrupts):
            return state.interrupts  # or its nodes would run up to their interrupts again
        return await self._go_on(None)

    async def _state(self) -> StateSnapshot:
        return await self._graph.aget_state(self._at(self._thread.config), subgraphs=True)

    def _at(self, config: RunnableConfig) -> RunnableConfig:
        ids = {"checkpoint_id": self._starts_at} if self._starts_at else {}
        return merge_configs(config, {"configurable": ids})

    async def _go_on(self, input: Any) -> Questions:
        questions: dict[str, Interrupt[Any]] = {}
        items: Any = self._graph.astream(input, self._at(self._config), **self._options)
        try:
            async for namespace, mode, value in items:
                if mode == "values" and not namespace:
                    self._output = value
                elif mode == "updates" and not namespace and isinstance(value, dict):
                    questions |= {one.id: one for one in value.get(INTERRUPT, ())}
        except Exception as error:
            is_a_signals = input is not None and "answered" in self._log.saved("run")
            if not (is_invalid_resume(error) and is_a_signals):
                raise
            self._warn_of_misfit()
            return await self._go_on(None)
        return list(questions.values())

    async def _answer(self, question: Interrupt[Any]) -> tuple[str, Any]:
        values = self._thread.values  # a replay reads it back, and a message's text becomes a `str`
        prompt = values.unpack(values.pack(question.value, "an interrupt's value"))
        while True:
            name = self._run.name_for(f"interrupt-{question.id[:12]}")
            answer = await self._run.until_signal(
                name,
                _answer_type(question.value),
                prompt=prompt,
                timeout=self._run.approval_timeout,
            )
            if (value := _resume_value(question.value, answer)) is not _MISFIT:
                return question.id, value
            self._warn_of_misfit()

    def _warn_of_misfit(self) -> None:
        attempt = self._run.attempt
        handoff = attempt.route.name, attempt.lease.record.envelope.id
        log.warning("%s: %s asks again, as an answer does not fit its interrupt", *handoff)

    async def _save(self, key: str, value: Any) -> None:
        await outliving(self._log.save("run", key, cbor2.dumps(value)))


class _NothingToSave:
    """Stands in for the pending checkpoint of a subgraph that has no checkpointer.

    With `durability="sync"`, LangGraph waits for it all the same, and raises `AttributeError`.
    """

    def result(self) -> None:
        pass

    def __await__(self) -> Iterator[None]:
        return iter(())


PregelLoop._put_checkpoint_fut = _NothingToSave()  # type: ignore[assignment]


async def _nothing() -> None:
    pass


def _by_id(input: Any, questions: Questions) -> Any:
    """Adds the question's id to an answer, or a replay would give that to the next question."""
    if not isinstance(input, Command) or input.resume is None or len(questions) != 1:
        return input
    is_named = isinstance(input.resume, dict) and questions[0].id in input.resume
    return input if is_named else dataclasses.replace(input, resume={questions[0].id: input.resume})


def _answer_type(question: Any) -> Any:
    """The type to wait for. By it, the console and the command line recognise an approval."""
    return bool | str | dict[str, Any] if _is_for_one(question) or _is_for_many(question) else None


def _is_for_one(question: Any) -> bool:
    return isinstance(question, dict) and question.get("type") == "tool_approval"


def _is_for_many(question: Any) -> bool:
    return isinstance(question, dict) and question.keys() == {"action_requests", "review_configs"}


def _resume_value(question: Any, answer: Any) -> Any:
    """Turns a person's answer to an `interrupt()` into the value that the graph takes.

    For `HumanInTheLoopMiddleware`, they may also answer True, False, or a reason to refuse. Where
    it asks about several calls at once it has no schema, and LangGraph keeps an answer that makes
    it fail for every later try. So we check that answer first.
    """
    if not _is_for_many(question):
        return _decision(answer) if _is_for_one(question) else answer
    allowed = [review["allowed_decisions"] for review in question["review_configs"]]
    if isinstance(answer, bool | str):
        answer = {"decisions": [answer] * len(allowed)}
    given = answer.get("decisions") if isinstance(answer, dict) else None
    if not isinstance(given, list | tuple) or len(given) != len(allowed):
        return _MISFIT
    decisions = list(map(_decision, given))
    return answer | {"decisions": decisions} if all(map(_fits, decisions, allowed)) else _MISFIT


def _decision(answer: Any) -> Any:
    if isinstance(answer, str):
        return {"type": "reject", "message": answer}
    return {"type": "approve" if answer else "reject"} if isinstance(answer, bool) else answer


def _fits(decision: Any, allowed: list[str]) -> bool:
    match decision:
        case {"type": "approve" | "reject" as kind}:
            return kind in allowed
        case {"type": "edit" as kind, "edited_action": {"name": str(), "args": dict()}}:
            return kind in allowed
        case {"type": "respond" as kind, "message": str() | list()}:
            return kind in allowed
    return False
