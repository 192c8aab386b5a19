"""Reads an OpenAI agent's session as the first attempt found it, and writes to it only once."""

from functools import partial
from typing import Any

from agents import OpenAIConversationsSession, OpenAIResponsesCompactionSession
from agents.memory.session import _current_history_window
from agents.run_internal import session_persistence

from handoff_mq.integrations.openai_agents.running import (
    AgentRun,
    hook_sdk,
    split_extras,
    with_extras,
)

_STEPS = {
    "get_items": "read",
    "add_items": "add",
    "pop_item": "pop",
    "run_compaction": "compact",
    "_defer_compaction": "defer",
}


def install() -> None:
    hook_sdk(session_persistence, "_call_session_method", _session_call, "method")


def identity(session: Any) -> str | None:
    """The session's id, or None for a conversation at OpenAI, which may have no id yet."""
    return (
        None
        if _layer(session, OpenAIConversationsSession)
        else getattr(session, "session_id", None)
    )


async def _keep_conversation(run: AgentRun) -> None:
    """Records the id that a conversation at OpenAI gets on first use, for a replay to reuse."""
    if session := _layer(run.session, OpenAIConversationsSession):
        made = await run.step("session/id", session._get_session_id, is_pure=True)
        session._session_id = session._session_id or made


async def _session_call(run: AgentRun, call: partial[Any]) -> Any:
    session, method = run.session, call.args[0]
    what = next((s for name, s in _STEPS.items() if getattr(session, name, None) == method), None)
    if what is None:
        return await call()
    if not run.has_used_session:
        run.has_used_session = True
        await _keep_conversation(run)
    window, compacting = (
        _current_history_window.get(),
        _layer(session, OpenAIResponsesCompactionSession),
    )
    has_run = False

    async def invoke() -> Any:
        nonlocal has_run
        has_run, value = True, await call()
        deferred = compacting and what == "defer" and compacting._deferred_response_id
        return with_extras(value, limit=window and window.limit, deferred=deferred)

    value, extras = split_extras(await run.step(f"session/{what}", invoke, is_pure=what == "read"))
    if window:
        window.limit = extras.get("limit", window.limit)
    if compacting and not has_run:  # it compacts only if it has seen each of the run's writes
        compacting._mutation_generation += what == "add"
        if what in ("defer", "compact"):
            compacting._deferred_response_id = extras.get("deferred")
    return value


def _layer(session: Any, kind: type) -> Any:
    """The session of this kind, which may be inside another, as in an `EncryptedSession`."""
    while session is not None and not isinstance(session, kind):
        session = getattr(session, "underlying_session", None)
    return session
