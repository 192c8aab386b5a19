"""Reads an OpenAI agent's session as the first attempt found it, and writes to it only once."""

from functools import partial
from typing import Any

from agents import OpenAIConversationsSession, OpenAIResponsesCompactionSession
from agents.memory.session import _current_history_window
from agents.run_internal import session_persistence

from handoff_mq.integrations.openai_agents.scope import Scope, hook_sdk, noted, unnoted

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
    """None for a conversation on OpenAI's side, whose id may not have been made yet."""
    return (
        None
        if _layer(session, OpenAIConversationsSession)
        else getattr(session, "session_id", None)
    )


async def _keep_conversation(scope: Scope) -> None:
    """Such a session makes its id when it is first used, and a replay must go on with that one."""
    if session := _layer(scope.session, OpenAIConversationsSession):
        made = await scope.step("session/id", session._get_session_id, is_pure=True)
        session._session_id = session._session_id or made


async def _session_call(scope: Scope, call: partial[Any]) -> Any:
    session, method = scope.session, call.args[0]
    what = next((s for name, s in _STEPS.items() if getattr(session, name, None) == method), None)
    if what is None:
        return await call()
    if not scope.has_used_session:
        scope.has_used_session = True
        await _keep_conversation(scope)
    window, compacting = (
        _current_history_window.get(),
        _layer(session, OpenAIResponsesCompactionSession),
    )
    has_run = False

    async def invoke() -> Any:
        nonlocal has_run
        has_run, value = True, await call()
        deferred = compacting and what == "defer" and compacting._deferred_response_id
        return noted(value, limit=window and window.limit, deferred=deferred)

    value, notes = unnoted(await scope.step(f"session/{what}", invoke, is_pure=what == "read"))
    if window:
        window.limit = notes.get("limit", window.limit)
    if compacting and not has_run:  # it compacts only if it has seen each of the run's writes
        compacting._mutation_generation += what == "add"
        if what in ("defer", "compact"):
            compacting._deferred_response_id = notes.get("deferred")
    return value


def _layer(session: Any, kind: type) -> Any:
    """The session of this kind, which may be inside another, as in an `EncryptedSession`."""
    while session is not None and not isinstance(session, kind):
        session = getattr(session, "underlying_session", None)
    return session
