"""A person's answer to an `interrupt()`, as the graph takes it."""

from typing import Any

MISFIT = object()
"""The answer does not fit the question, which is then asked again."""


def answer_type(question: Any) -> Any:
    """By this type the console and the command line know a wait for an approval."""
    return bool | str | dict[str, Any] if _is_for_one(question) or _is_for_many(question) else None


def _is_for_one(question: Any) -> bool:
    return isinstance(question, dict) and question.get("type") == "tool_approval"


def _is_for_many(question: Any) -> bool:
    return isinstance(question, dict) and question.keys() == {"action_requests", "review_configs"}


def resume_value(question: Any, answer: Any) -> Any:
    """`HumanInTheLoopMiddleware` also takes True, False, or a refusal's reason as text.

    Where it asks about several calls at once it has no schema, and LangGraph keeps an answer that
    makes it fail for every later try. So we check that answer first.
    """
    if not _is_for_many(question):
        return _decision(answer) if _is_for_one(question) else answer
    allowed = [review["allowed_decisions"] for review in question["review_configs"]]
    if isinstance(answer, bool | str):
        answer = {"decisions": [answer] * len(allowed)}
    given = answer.get("decisions") if isinstance(answer, dict) else None
    if not isinstance(given, list | tuple) or len(given) != len(allowed):
        return MISFIT
    decisions = list(map(_decision, given))
    return answer | {"decisions": decisions} if all(map(_fits, decisions, allowed)) else MISFIT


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
