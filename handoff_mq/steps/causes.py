"""Finds which exceptions lie behind an exception."""

from collections.abc import Container

from handoff_mq.errors import Reject, Stale


def causes(error: BaseException, relayed: Container[int] = ()) -> list[BaseException]:
    """Returns the error, what it was raised from or in place of, and what it groups, to any depth.

    `relayed` has the ids of errors that were made elsewhere and raised again, as a step's are. Like
    a group, such an error replaces nothing that its new raiser happened to be handling.
    """
    found: dict[int, BaseException] = {}  # by identity: an exception may not be hashable
    waiting: list[BaseException | None] = [error]
    while waiting:
        one = waiting.pop()
        if one is None or id(one) in found:
            continue
        found[id(one)] = one
        waiting.append(one.__cause__)
        if isinstance(one, BaseExceptionGroup):
            waiting += one.exceptions
        elif one.__suppress_context__ and one.__cause__ is None and id(one) not in relayed:
            waiting.append(one.__context__)
    return list(found.values())


def comes_of(error: BaseException, others: list[BaseException]) -> bool:
    return any(cause is other for cause in causes(error) for other in others)


def ungrouped(error: BaseException) -> BaseException:
    """Returns the `Reject` or `Stale` in a `TaskGroup`'s error, so that it keeps its meaning."""
    if isinstance(error, BaseExceptionGroup):
        first, *others = map(ungrouped, error.exceptions)
        if isinstance(first, Reject | Stale) and all(type(e) is type(first) for e in others):
            return first
    return error
