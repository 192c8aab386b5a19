"""Checks at import that pydantic-ai has the hooks that we use.

An override that it no longer calls would fail in silence, and leave calls unrecorded.
"""

from importlib.metadata import version
from pkgutil import resolve_name

_HOOKS = {
    "pydantic_ai:Agent": "_get_instructions",
    "pydantic_ai:AbstractToolset": "_executes_tools",
    "pydantic_ai:RunContext": "_queue_pending _tool_call_order",
    "pydantic_ai.models:Model": "_start_request_deadline",
    "pydantic_ai.capabilities:AbstractCapability": """
        _get_default_run_id_for_inputs _handles_deferred_tool_calls after_run before_node_run
        get_default_conversation_id get_wrapper_toolset handle_deferred_tool_calls on_run_error
        prepare_model_request prepare_output_tools wrap_output_process wrap_run
        wrap_run_event_stream wrap_tool_execute
    """,
    "pydantic_ai.durable_exec:BaseDurabilityCapability": "durable_sleep external_event_waiter",
}


def require_hooks() -> None:
    missing = [
        f"{owner.partition(':')[2]}.{name}"
        for owner, names in _HOOKS.items()
        for name in names.split()
        if not hasattr(resolve_name(owner), name)
    ]
    if missing:
        raise ImportError(
            f"pydantic-ai {version('pydantic-ai-slim')} lacks {', '.join(missing)}, so its agents "
            "cannot be made durable; upgrade handoff-mq, or install pydantic-ai-slim 2.82"
        )
